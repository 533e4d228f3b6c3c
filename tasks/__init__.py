"""One thin, tracked task per stage, with the cache and the MLflow record they share."""
