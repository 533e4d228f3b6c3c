"""Record ranges and scales in MLflow."""
