"""Behind compare.py: the trials, their statistics and the report."""
