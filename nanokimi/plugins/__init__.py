"""Models and optimizers as plug-ins. K2 and Muon are two of them. docs/modifying.md is the manual.

models.py        a file with ModelConfig and Model
optimizers.py    a copy of optimizer.py, a file with `create`, or a class
adapter.py       another package's class, run on copies of the weights
given.py         classes that a call from Python gives in place of files
"""
