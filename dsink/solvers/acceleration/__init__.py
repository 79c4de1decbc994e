"""Ways to converge in fewer iterations, in a form that any solver can use."""
