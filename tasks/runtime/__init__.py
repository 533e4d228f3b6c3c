"""The state of one run: its stages, its record in MLflow and Prefect, and who is told of it."""
