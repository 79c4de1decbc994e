"""A list of pairs."""
