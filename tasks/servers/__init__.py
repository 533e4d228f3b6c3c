"""Kiln's own Prefect and MLflow servers, and the addresses of the user's."""
