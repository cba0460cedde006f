"""Capture, the export pipeline, and one compile step a target."""
