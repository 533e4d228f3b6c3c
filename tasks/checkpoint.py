"""Stage `checkpoint`: fetch the model, check its tensors against its config, and hash its files."""

from dataclasses import dataclass

from kiln.core.checkpoint.digests import hash_files
from kiln.core.checkpoint.source import TOKENIZER_FILES
from kiln.core.disk.files import fingerprint
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.models.opening import open_checkpoint
from kiln.tasks.plan import Plan
from kiln.tasks.runtime.run import current_run
from kiln.tasks.runtime.stage import stage


@dataclass(frozen=True)
class Model:
    checkpoint: Checkpoint
    digests: dict[str, str]  # file -> sha256

    @property
    def weights_key(self) -> str:
        return fingerprint([self.digests[name] for name in ("config.json", *self.checkpoint.tensors.files)])

    @property
    def tokenizer_key(self) -> str:
        """The family is part of it, because transformers picks the tokenizer's class by it."""
        files = {name: digest for name, digest in self.digests.items() if name in TOKENIZER_FILES}
        return fingerprint(files, self.checkpoint.architecture.config.model_type)


@stage("checkpoint")
def fetch_checkpoint(plan: Plan) -> Model:
    run = current_run()
    run.progress(0, 0, f"fetching {plan.source.model}")
    checkpoint = open_checkpoint(plan.source.fetch())
    digests, run.cached = hash_files(checkpoint.folder, checkpoint.files, run.home.cache / "digests", run.progress)
    model = Model(checkpoint, digests)
    run.tracker.tags({"kiln.weights": model.weights_key})
    return model
