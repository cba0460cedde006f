"""Each kind of MODEL that export can start from."""
