"""What `nanokimi NAME` and the Python API call. Only these import the top-level files."""
