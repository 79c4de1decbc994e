"""The collections that are compared."""
