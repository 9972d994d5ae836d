"""A small training runtime on NumPy."""
