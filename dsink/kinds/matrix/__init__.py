"""A matrix: every row of x against every row of y."""
