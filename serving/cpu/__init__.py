"""The vLLM platform plugin that rehearses a Gaudi on a CPU."""
