"""Writes into tensors, and copies of them."""
