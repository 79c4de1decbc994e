"""The last resort: Newton's method in float64, on any device. It is slow, but nothing in it underflows."""
