"""The graph editor, the pass manager and the cost model."""
