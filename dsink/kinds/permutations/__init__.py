"""A permutation test: each sample of x against one control."""
