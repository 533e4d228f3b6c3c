"""Stage `checkpoint`: fetch the model, check its tensors against its config, hash its files, and merge an adapter."""

from kiln.core.bundle.manifest import BaseRecord, SourceRecord
from kiln.core.checkpoint.source import ModelSource
from kiln.core.disk.in_use import held_in_use
from kiln.core.models.importing import import_model
from kiln.core.models.pinned import Model
from kiln.core.planning.model import ModelPlan
from kiln.tasks.runtime.run import Run, stage


@stage("checkpoint")
def fetch_checkpoint(run: Run, plan: ModelPlan) -> Model:
    run.progress(0, 0, f"fetching {plan.source.model}")
    model, run.cached = import_model(plan.source, run.home.cache, run.progress)
    if model.checkpoint.folder.is_relative_to(run.home.cache):
        run.resources.enter_context(held_in_use(model.checkpoint.folder))
    run.tracker.tags({"kiln.weights": model.weights_key})
    return model


def source_record(source: ModelSource, model: Model) -> SourceRecord:
    """For a manifest, which names a model only if it is on the hub."""
    base = source.base and BaseRecord(model=source.base.commit and source.base.model, revision=source.base.commit)
    return SourceRecord(model=source.commit and source.model, revision=source.commit, files=model.digests, base=base)


def source_tags(source: ModelSource) -> dict[str, str]:
    """Where the model came from, for a run and for a version."""
    tags = {"kiln.model": source.model, **source.links}
    if base := source.base:
        tags |= {"kiln.base": base.model} | ({"kiln.base_commit": base.commit} if base.commit else {})
    return tags
