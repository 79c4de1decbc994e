"""Tables with one point a row, and the samples in them."""
