"""What a worker does with a tile: read the rows, solve, and write."""
