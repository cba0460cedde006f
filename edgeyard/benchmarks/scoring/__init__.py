"""Scoring models on a data set, and finding the scores of a bundle that was timed."""
