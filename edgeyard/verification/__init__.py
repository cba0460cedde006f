"""Comparing a graph or a bundle with its source."""
