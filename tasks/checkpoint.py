"""Stage `checkpoint`: fetch the model, check its tensors against its config, and hash its files."""

from kiln.core.checkpoint.digests import hash_files
from kiln.core.models.opening import open_checkpoint
from kiln.core.models.pinned import Model
from kiln.core.planning.model import ModelPlan
from kiln.tasks.runtime.run import Run, stage


@stage("checkpoint")
def fetch_checkpoint(run: Run, plan: ModelPlan) -> Model:
    run.progress(0, 0, f"fetching {plan.source.model}")
    checkpoint = open_checkpoint(plan.source.fetch())
    digests, run.cached = hash_files(checkpoint.folder, checkpoint.files, run.home.cache / "digests", run.progress)
    model = Model(checkpoint, digests)
    run.tracker.tags({"kiln.weights": model.weights_key})
    return model
