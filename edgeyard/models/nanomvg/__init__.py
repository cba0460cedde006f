"""NanoMVG (Guan et al.), reconstructed from section III of its paper. No code of it is public."""
