"""Rewrites that are close to the model and not equal, which the budget judges."""
