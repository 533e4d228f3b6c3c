"""What only vLLM on Gaudi cards needs."""
