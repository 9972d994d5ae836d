"""Finds, seeds and saves the random generators of `random`, NumPy and PyTorch that user code holds."""
