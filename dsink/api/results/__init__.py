"""One result class for each kind of store."""
