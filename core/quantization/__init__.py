"""From measured ranges to scales, and to weights rounded to FP8."""
