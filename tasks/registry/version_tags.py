"""The tags that say what a version in the registry is, how it was judged, and what became of it."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # serving a folder reads these names, and needs no MLflow
    from mlflow import MlflowClient

BUILD = "kiln.build_key"  # of the inputs and methods; the run that made the bundle has it too
FINGERPRINT = "kiln.fingerprint"  # of the files that vLLM loads
SOURCE = "kiln.source_key"  # of the weights and the tokenizer that it was made from
PARENT_RUN = "kiln.parent_run"  # such as the training run of those weights

BACKEND = "kiln.backend"  # only a version that was judged has it
ENGINE = "kiln.engine"
JUDGED_ON = "kiln.judged_on"  # `own` text, or `packaged`
JUDGED_CONTEXT = "kiln.judged_context"
PARSERS = "kiln.parsers"
CHECKS = "kiln.checks"  # JSON: the checks of its verdict, with their limits
TESTS, TESTS_BY_KEY = "kiln.tests_key", "kiln.tests_by_key"  # hashes of the settings that decided it
RETESTED = "kiln.retested_in"  # the run in which it passed again, under other settings or loads
FAILED_RETEST, FAILED_ON = "kiln.failed_retest", "kiln.failed_on"  # the run in which it did not, and its backend

REPLACED = "kiln.replaced"  # the champion before it, or `none`
# For a recalibration: the recipe's own data source, and a hash of its deciding keys.
BASE_DATA, RECIPE = "kiln.base_data", "kiln.recipe_key"

WAITS_FOR = "kiln.waits_for"  # why it was registered as a challenger
APPROVED_BY, APPROVAL_REASON, APPROVED_AT = "kiln.approved_by", "kiln.approval_reason", "kiln.approved_at"
ROLLED_BACK = "kiln.rolled_back"
ROLLED_BACK_BY, ROLLBACK_REASON, ROLLED_BACK_AT = "kiln.rolled_back_by", "kiln.rollback_reason", "kiln.rolled_back_at"


def set_tags(client: "MlflowClient", version: Any, tags: dict[str, str]) -> None:
    for key, value in tags.items():
        client.set_model_version_tag(version.name, version.version, key, value)


def users_tags(tags: dict[str, str]) -> dict[str, str]:
    return {key: value for key, value in tags.items() if not key.startswith(("kiln.", "mlflow."))}


def lineage_of(tags: dict[str, str]) -> dict[str, str]:
    return users_tags(tags) | {key: value for key, value in tags.items() if key == PARENT_RUN}
