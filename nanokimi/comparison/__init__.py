"""Behind compare.py: the arms, their runs, the statistics and the reports."""
