"""The vLLM load format for a bundle's per-rank files, on either backend."""
