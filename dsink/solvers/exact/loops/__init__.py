"""The compiled parts of the transport simplex. They allocate nothing, and do not hold the GIL.

A pair's costs are a matrix of n *rows* and m *columns*. The side with fewer bins gives the columns, whether it is the
source or the target. Column j is *node* j, and row i is node m + i. An *arc* leads from a row to a column, and the
potentials are f for the rows and g for the columns.
"""
