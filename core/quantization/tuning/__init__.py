"""Tuned rounding: offline effort that brings FP8 weights closer to the original."""
