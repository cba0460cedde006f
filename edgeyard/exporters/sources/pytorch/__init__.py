"""PyTorch to ONNX, once. Everything after this works on the graph."""
