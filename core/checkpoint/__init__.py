"""Checkpoints as files: finding them, and reading and writing safetensors."""
