"""The reference of a run whose servers give no logprobs: the operator's URL, or else the original on the CPU."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace

from kiln.core.errors import InputError
from kiln.core.evaluation.benchmarked import Reference
from kiln.core.evaluation.cases import Case, Mark
from kiln.core.evaluation.gaps import Gap
from kiln.core.evaluation.generation import Grade, Reply, grade_replies
from kiln.core.evaluation.remote_reference import RemoteReference, reference_url
from kiln.core.evaluation.task_scores import Tasks, TaskScores
from kiln.core.recipe import Serving
from kiln.serving.reference import connect_reference, reference_engine
from kiln.tasks.benchmarking.served_model import ServedModel


@dataclass
class ServedReference(Reference):
    model: ServedModel
    label: str

    def grade(self, replies: Sequence[Reply]) -> list[Grade]:
        def measure() -> list[Grade]:
            with self.model.serving() as client:
                return grade_replies(client, replies, self.model.progress)

        return self.model.cached("grades", [asdict(reply) for reply in replies], list[Grade], measure)

    def solve(self, tasks: Tasks) -> TaskScores:
        return self.model.solve(tasks)

    def take(self, cases: Sequence[Case]) -> list[Mark]:
        return self.model.take(cases)

    def has_room(self) -> bool:
        return self.model.has_room()

    def stop(self) -> None:
        self.model.stop()


class ReferenceFinder:
    """Finds the reference only when the benchmark asks for it, since most runs need none."""

    def __init__(self, original: ServedModel) -> None:
        self._original = original
        self.served: ServedModel | None = None
        self.is_remote = False  # then nothing that it gave is cached: Kiln cannot know what runs there

    def find(self) -> Reference | Gap:
        original, run, plan = self._original, self._original.run, self._original.plan
        folder, limit = original.deployment.folder, plan.served_limit
        if url := reference_url():
            endpoint, self.is_remote = connect_reference(url, limit), True
            run.resources.enter_context(closing(endpoint.client))
            run.tracker.tags({"kiln.reference": f"{endpoint.model}, at a URL"})
            return RemoteReference(endpoint, folder, limit, plan.recipe.benchmark, run.progress)
        try:
            engine = reference_engine()
        except InputError:
            reason = "the engine gives no logprobs, and this host has no reference to score its tokens"
            return Gap("logprobs", f"{reason}; give --reference-url, or install Kiln's extra cpu", "faithful")
        # None of the recipe's flags: they may be what turned logprobs off. An FP8 source has Gaudi 3's range.
        own = plan.recipe.serving
        serving = Serving(max_model_len=limit, boot_timeout_s=own.boot_timeout_s, **own.parsers)
        recipe = plan.recipe.model_copy(update={"serving": serving})
        plain = replace(plan, recipe=recipe, engine=engine, target="gaudi3", original_tp=None, launcher=None)
        self.served = ServedModel(run, "reference", plain, original.samples, folder, original.fingerprint)
        run.tracker.tags({"kiln.reference": f"{engine.backend}: {engine.software}"})
        return ServedReference(self.served, f"the original on the backend {engine.backend}")
