"""Offline effort that brings FP8 weights closer to the original: tuned rounding, and what to keep in BF16."""
