"""Results as one self-contained page, or as a table."""
