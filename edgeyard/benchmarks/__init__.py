"""Timing bundles, and the results that record it."""
