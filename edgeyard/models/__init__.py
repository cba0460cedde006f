"""The networks as published, and checkpoint loading."""
