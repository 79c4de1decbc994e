"""Finding the nearest rows without solving every pair."""
