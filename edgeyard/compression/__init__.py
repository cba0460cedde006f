"""Approximate rewrites, which export keeps only if they meet the accuracy budget."""
