"""Scoring answers against labels, or against the FP32 model's answers."""
