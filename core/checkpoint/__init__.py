"""Safetensors in and out, model families, and the bundle."""
