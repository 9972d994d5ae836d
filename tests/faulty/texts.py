"""Faulty tokenizers."""
