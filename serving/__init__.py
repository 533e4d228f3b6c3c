"""Start, watch and stop vLLM."""
