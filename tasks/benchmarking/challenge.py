"""Set a candidate beside the champion. Each comparison is made, or becomes a gap that forbids a pass."""

from kiln.core.bundle.manifest import Manifest
from kiln.core.errors import InputError
from kiln.core.evaluation.findings import EARLIER, FIXED, Findings, Gap, logprob_gaps
from kiln.core.evaluation.gate import judge
from kiln.core.evaluation.slowdown import why_not_comparable
from kiln.core.evaluation.suite import Answers, Suite, compare_answers, compare_with_champion
from kiln.core.recipe import Serving
from kiln.tasks.benchmarking.earlier_original import Earlier, earlier_answers
from kiln.tasks.benchmarking.served_model import Contestant
from kiln.tasks.benchmarking.speed_trial import compare_speed
from kiln.tasks.benchmarking.succession import succession_gaps
from kiln.tasks.registry import version_tags
from kiln.tasks.registry.champion import Champion

QUALITY, SPEED = "quality beside the champion's", "speed beside the champion's"


class Challenge:
    """Its three steps add to `findings`, and are called in order."""

    def __init__(self, champion: Champion, candidate: Contestant, manifest: Manifest, findings: Findings) -> None:
        self._champion, self._candidate, self._manifest, self._findings = champion, candidate, manifest, findings
        self._limits, self._baseline = candidate.plan.recipe.gate, champion.speed()
        self._is_new_model = champion.other_source(manifest) is not None
        # A person sets another model beside the champion. A larger one is slower, and may still be wanted.
        self._is_for_a_person = self._is_new_model and self._limits.new_model == "wait"
        self._is_itself = champion.is_bundle(manifest)
        self._answers: dict[str, Answers] = {}
        self._earlier: Earlier | None = None
        self.rival: Contestant | None = None  # serves the champion's bundle
        self._obstacle = ""  # why there is no rival
        findings.gaps += succession_gaps(candidate.plan, manifest, champion)

    def hear_champion(self, original: Contestant, suites: dict[str, Suite]) -> None:
        """Before the candidate's server starts, for they may need the same cards."""
        self._hear_earlier_original(original, suites[FIXED])
        if self._is_for_a_person or (self._is_itself and self._candidate.plan.recipe.benchmark.reuse):
            return
        self._obstacle = self._enter_rival() or ""
        if self.rival and not self._is_new_model:
            self._answers = {name: self.rival.answers(suite) for name, suite in suites.items()}
            if not self._candidate.has_room():
                self.rival.stop()
        elif not (self._is_new_model or self._is_itself):
            self._findings.gaps.append(Gap(QUALITY, f"the champion cannot be served beside it: {self._obstacle}"))

    def compare_quality(self, before: dict[str, Answers], after: dict[str, Answers]) -> None:
        findings = self._findings
        for name, answers in self._answers.items():
            if found := compare_with_champion(before[name], after[name], answers):
                findings.against_champion[name] = found
        if after[FIXED].scores and len(findings.against_champion) < len(self._answers):
            findings.gaps.append(Gap(QUALITY, "the champion's server fails requests for logprobs; see its log"))
        if earlier := self._earlier:
            answers = self._candidate.answers(earlier.suite)
            findings.comparisons[EARLIER] = compare_answers(earlier.answers, answers, earlier.suite.top)
            findings.gaps += logprob_gaps(earlier.answers, answers) if not after[FIXED].lacks_logprobs else []

    def compare_speed(self) -> None:
        findings, baseline, ours = self._findings, self._baseline, self._findings.speeds["candidate"]
        if self._is_for_a_person:
            return
        difference = why_not_comparable(ours, baseline) if baseline else "the champion has no record of its speed"
        # On other hardware, nothing says what the earlier engine would have reached.
        is_new_engine = baseline and baseline.hardware == ours.hardware and baseline.software != ours.software
        if judge(findings, self._limits).verdict == "fail":
            findings.notes.append("Speed was not set beside the champion's, since quality had failed.")
        elif self._is_itself and not (is_new_engine or self.rival):
            findings.notes.append("The candidate is the champion's own bundle.")
        elif not difference:
            compare_speed(findings, self._candidate, self.rival, baseline)
        elif is_new_engine:
            reason = f"the engine has changed, and what that costs in speed is hidden, since {difference}"
            findings.gaps.append(Gap(SPEED, f"{reason}; change one thing at a time, or approve it"))
        elif self.rival:
            compare_speed(findings, self._candidate, self.rival, None)
        else:
            findings.gaps.append(Gap(SPEED, f"speed is not comparable: {difference}, and {self._obstacle}"))

    def _hear_earlier_original(self, original: Contestant, suite: Suite) -> None:
        tags, baseline = self._champion.version.tags, self._baseline
        backend = baseline.backend if baseline else tags.get(version_tags.BACKEND)
        if backend != original.engine.backend or not self._limits.hold_to_earlier_engine:
            return
        # Without a record, the plainest settings stand in for the champion's.
        plain = original.settings | Serving().model_dump(mode="json", include={"extra_flags", "buckets"})
        then = (baseline.software, baseline.settings) if baseline else (tags.get(version_tags.ENGINE), plain)
        found = earlier_answers(original, suite, *then)
        if isinstance(found, Gap):
            self._findings.gaps.append(found)
        else:
            self._earlier = found

    def _enter_rival(self) -> str | None:
        """Returns why it cannot be served here, on the candidate's tokens and at its sizes."""
        theirs, ours = self._champion.manifest, self._manifest
        if theirs is None:
            return "its copy in the registry is damaged"
        if self._candidate.plan.backend == "hpu" and theirs.target != ours.target:
            return f"it is made for {theirs.target}"
        shapes = [(one.source.files["config.json"], one.source.tokenizer) for one in (theirs, ours)]
        if shapes[0] != shapes[1]:
            return "it has another config or tokenizer"
        if self._champion.folder is None:
            return "its copy in the registry is damaged"
        try:
            self.rival = self._candidate.like("champion", self._champion.folder, theirs.model_fingerprint)
        except InputError:
            return "it does not fit these parallel sizes"
        return None
