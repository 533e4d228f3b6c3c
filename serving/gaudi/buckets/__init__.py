"""The shapes that vllm-gaudi compiles while it warms up: derived from data, and set beside its default."""
