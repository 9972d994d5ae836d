"""State dicts of models and optimizers."""
