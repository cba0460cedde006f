"""The OAK-D."""
