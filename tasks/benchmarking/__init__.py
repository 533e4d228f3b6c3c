"""What the stages `benchmark` and `gate` are made of."""
