"""What compare.py needs around its method.

options.py    its flags; configure.py turns them into the arms of arms.py
trials.py     training and reusing runs, on the processes of pool.py; code.py notices edits
stats.py      the arithmetic, and speedup.py that of other budgets
report.py     the words and tables, with setup.py, figure.py, results.py and text.py
folder.py     where they go
"""
