"""Time, MACs and parameters by PyTorch module."""
