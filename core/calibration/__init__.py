"""The layer-by-layer forward pass, and the ranges that it measures."""
