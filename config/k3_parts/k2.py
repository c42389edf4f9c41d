# Nothing: with every part off, config/models/k3.py computes K2.
