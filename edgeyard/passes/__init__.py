"""Exact graph rewrites, one a file: folds and lowerings."""
