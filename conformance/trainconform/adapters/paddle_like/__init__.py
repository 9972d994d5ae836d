"""Base classes for frameworks that have Paddle's API, which are Paddle itself and the reference.

Throughout, `api` is the framework's top-level module.
"""
