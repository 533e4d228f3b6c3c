"""MLflow's model registry: versions, the champion, and their files."""
