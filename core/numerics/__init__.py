"""Device profiles and scale methods."""
