"""Exact rewrites that remove work on every target."""
