"""What an export is verified against: samples, the probe, and the source model's outputs."""
