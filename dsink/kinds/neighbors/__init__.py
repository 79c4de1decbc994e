"""A search: the nearest rows of y to each row of x."""
