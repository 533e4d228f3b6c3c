"""Bundles in the compressed-tensors format, which stock vLLM loads."""
