"""One package a target, holding all that knows its vendor."""
