"""TensorRT, on a GPU or a DLA."""
