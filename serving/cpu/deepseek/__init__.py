"""Kiln's own DeepSeek V4 and V4.1, for text. Only `model.py` imports vLLM."""
