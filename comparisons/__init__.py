"""Scripts that measure edgeyard beside its peers. Run each as `python -m comparisons.NAME`."""
