"""Datasets, the layer-by-layer forward pass, and Gaudi measurement files."""
