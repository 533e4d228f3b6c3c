"""On PYTHONPATH, for the many processes that tests start: Prefect's runs and workers, MLflow, Ray."""

from contextlib import suppress

with suppress(ImportError):
    from kiln.core.host.startup import spare_full_collections

    spare_full_collections()
