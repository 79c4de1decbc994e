"""The last resort: Newton's method in float64, on any device. It is slow, but nothing in it underflows.

`array/unbalanced.py` also uses `dual`, `iteration` and `unbalanced_value`, with a faster kernel that can underflow.
"""
