"""Hides the real vLLM."""
