"""Descriptions of models: their families, their layers, and a checkpoint read by those."""
