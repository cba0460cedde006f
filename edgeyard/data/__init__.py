"""Reading images, video, labels, auxiliary inputs and data sets."""
