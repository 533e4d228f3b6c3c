"""Set a candidate beside the champion. Each comparison is made, or becomes a gap that forbids a pass."""

from dataclasses import replace

from kiln.core.bundle.kinds import kind_of
from kiln.core.bundle.manifest import Manifest
from kiln.core.errors import InputError
from kiln.core.evaluation.driver import CHAMPION_QUALITY, Baseline, Earlier
from kiln.core.evaluation.findings import Findings
from kiln.core.evaluation.gaps import Gap
from kiln.core.evaluation.gate import judge
from kiln.core.evaluation.slowdown import why_not_comparable
from kiln.core.evaluation.suite import Suite
from kiln.core.recipe import Serving
from kiln.serving.backends import BACKENDS
from kiln.serving.describe import architecture_in
from kiln.tasks.benchmarking.earlier_original import earlier_answers
from kiln.tasks.benchmarking.served_model import ServedModel
from kiln.tasks.benchmarking.speed_trial import compare_speed
from kiln.tasks.benchmarking.succession import needs_a_person, succession_gaps
from kiln.tasks.registry import version_tags
from kiln.tasks.registry.champion import Champion

SPEED = "speed beside the champion's"


class Challenge:
    """Decides how a candidate is compared with the champion, and serves the champion if that takes it."""

    def __init__(self, champion: Champion, original: ServedModel, candidate: ServedModel, manifest: Manifest) -> None:
        self._champion, self._original, self._candidate, self._manifest = champion, original, candidate, manifest
        self._limits, self._record = candidate.plan.recipe.gate, champion.speed()
        self._is_new_model = champion.other_source(manifest) is not None
        # A person sets another model beside the champion. A larger one is slower, and may still be wanted.
        self._is_for_a_person = self._is_new_model and needs_a_person(candidate.plan)
        self._is_itself = champion.is_bundle(manifest)
        self.gaps = list(succession_gaps(candidate.plan, manifest, champion))
        self.served_champion: ServedModel | None = None
        self._obstacle: str | None = None  # why it cannot be served
        if not (self._is_for_a_person or (self._is_itself and candidate.plan.recipe.benchmark.reuse)):
            self._obstacle = self._serve_champion()
        if self._obstacle and not (self._is_new_model or self._is_itself):
            self.gaps.append(Gap(CHAMPION_QUALITY, f"the champion cannot be served beside it: {self._obstacle}"))
        self.rival = self._serve_rival() if self._is_new_model and candidate.plan.held_out.has_tests else None

    def baseline(self) -> Baseline:
        # Perplexity cannot say which of two different models is better.
        model = None if self._is_new_model else self.served_champion
        return Baseline(model, self._compare_speed, self._find_earlier, self.rival)

    def _compare_speed(self, findings: Findings) -> None:
        record, ours = self._record, findings.speeds["candidate"]
        if self._is_for_a_person:
            return
        difference = why_not_comparable(ours, record) if record else "the champion has no record of its speed"
        # On other hardware, nothing says what the earlier engine would have reached.
        is_new_engine = record and record.hardware == ours.hardware and record.software != ours.software
        if judge(findings, self._limits).verdict == "fail":
            findings.notes.append("Speed was not set beside the champion's, since quality had failed.")
        elif self._is_itself and not (is_new_engine or self.served_champion):
            findings.notes.append("The candidate is the champion's own bundle.")
        elif not difference:
            compare_speed(findings, self._candidate, self.served_champion, record)
        elif is_new_engine:
            reason = f"the engine has changed, and what that costs in speed is hidden, since {difference}"
            findings.gaps.append(Gap(SPEED, f"{reason}; change one thing at a time, or approve it"))
        elif self.served_champion:
            compare_speed(findings, self._candidate, self.served_champion, None)
        else:
            findings.gaps.append(Gap(SPEED, f"speed is not comparable: {difference}, and {self._obstacle}"))

    def _find_earlier(self, suite: Suite) -> Earlier | Gap | None:
        tags, record, original = self._champion.version.tags, self._record, self._original
        backend = record.backend if record else tags.get(version_tags.BACKEND)
        if backend != original.engine.backend or not self._limits.hold_to_earlier_engine:
            return None
        # Without a record, the plainest settings stand in for the champion's.
        plain = original.settings | Serving().model_dump(mode="json", include={"extra_flags", "buckets"})
        then = (record.software, record.settings) if record else (tags.get(version_tags.ENGINE), plain)
        return earlier_answers(original, suite, *then)

    def _serve_rival(self) -> ServedModel | None:
        """The champion as it takes cases and tasks, for which it may have another config and tokenizer."""
        if isinstance(rival := self.served_champion or self._as_candidate(on_its_tokens=False), ServedModel):
            return rival
        reason = f"the champion is another model, and cannot take the cases and tasks beside it: {rival}"
        self.gaps.append(Gap(CHAMPION_QUALITY, f"{reason}; only an approval can promote it"))
        return None

    def _serve_champion(self) -> str | None:
        """Set `served_champion`, or return why it cannot be served."""
        if isinstance(found := self._as_candidate(on_its_tokens=True), str):
            return found
        self.served_champion = found
        return None

    def _as_candidate(self, *, on_its_tokens: bool) -> ServedModel | str:
        """The champion at the candidate's sizes and settings, or why it cannot be served so."""
        theirs, ours, plan = self._champion.manifest, self._manifest, self._candidate.plan
        if theirs is None:
            return "its copy in the registry is damaged"
        if BACKENDS[self._candidate.plan.backend].gaudi_plugin and theirs.target != ours.target:
            return f"it is made for {theirs.target}"
        shapes = [(one.source.files["config.json"], one.source.tokenizer) for one in (theirs, ours)]
        if on_its_tokens and shapes[0] != shapes[1]:
            return "it has another config or tokenizer"
        if self._is_new_model and self._candidate.plan.judges_original:
            return "the fork would load its published checkpoint, which the registry does not hold"
        if self._champion.folder is None:
            return "its copy in the registry is damaged"
        if shapes[0] != shapes[1]:
            if plan.launcher or kind_of(theirs).loader != kind_of(ours).loader:
                return "it needs another engine"
            if (
                architecture := architecture_in(self._champion.folder, kind_of(theirs).loader)
            ).max_positions < plan.served_limit:
                return "its context is shorter than the one that is judged"
            plan = replace(plan, architecture=architecture)
        try:
            return self._candidate.like("champion", self._champion.folder, theirs.model_fingerprint, plan)
        except InputError:
            return "it does not fit these parallel sizes"
