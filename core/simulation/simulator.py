"""Score bundles beside their original. Scores are kept, so that a rerun or a further look adds only the rest."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from kiln.core.calibration.rounds import round_tokens
from kiln.core.disk.cache import Entry, cache_entry, input_key
from kiln.core.disk.stored import load_results, save_results
from kiln.core.evaluation.quality import ExactScores, Scores
from kiln.core.models.architecture import Architecture
from kiln.core.progress import Progress, no_progress
from kiln.core.simulation.scoring import Scored, as_scores, score_states
from kiln.core.simulation.states import Subject, Text, write_states

RESULTS_FILE = "results.json"


@dataclass(frozen=True)
class Simulated:
    role: str
    folder: Path
    fingerprint: str  # of its files
    has_fp8_cache: bool = False


@dataclass
class Simulator:
    cache: Path
    architecture: Architecture
    original: Simulated
    how: Subject  # the original's. A bundle differs only in its folder and its rounding
    progress: Progress = no_progress
    worked: bool = False  # whether anything was computed, and not taken from the cache
    _rounds: list[tuple[Text, ...]] = field(default_factory=list)

    def scores(self, bundle: Simulated, texts: Sequence[Text], *, decodes: bool = False) -> tuple[Scores, ExactScores]:
        """The original's and the bundle's. With `decodes`, each token goes through the bundle's cache."""
        known = {text for some in self._rounds for text in some}
        self._rounds += self._cut([text for text in dict.fromkeys(texts) if text not in known])
        found: dict[Text, Scored] = {}
        wanted = set(texts)
        for some in (some for some in self._rounds if wanted.intersection(some)):
            found |= zip(some, self._score(bundle, some, decodes and bundle.has_fp8_cache), strict=True)
        return as_scores(texts, [found[text] for text in texts])

    def _cut(self, texts: list[Text]) -> Iterator[tuple[Text, ...]]:
        enough, start, tokens = round_tokens(self.architecture, self.how.device, may_stop=False), 0, 0
        for stop, text in enumerate(texts, 1):
            if (tokens := tokens + len(text.tokens)) >= enough or stop == len(texts):
                yield tuple(texts[start:stop])
                start, tokens = stop, 0

    def _score(self, bundle: Simulated, texts: tuple[Text, ...], decodes: bool) -> list[Scored]:
        subject = replace(self.how, folder=bundle.folder, is_bundle=True, decodes=decodes)

        def build(folder: Path) -> None:
            self.worked = True
            before, after = self._states(self.original, self.how, texts), self._states(bundle, subject, texts)
            with before.locked(), after.locked():
                scored = score_states((self.how, before.folder), (subject, after.folder), texts, self._named(bundle))
                shutil.rmtree(after.folder)  # the original's serve the next bundle too
            save_results(folder / RESULTS_FILE, list[Scored], scored)

        key = input_key("simulation", self.original.fingerprint, self._key(bundle, subject, texts))
        (entry := cache_entry(self.cache, "benchmark", key)).ensure(build)
        return load_results(entry.folder / RESULTS_FILE, list[Scored])

    def _states(self, model: Simulated, subject: Subject, texts: tuple[Text, ...]) -> Entry:
        key = self._key(model, subject, texts)
        entry, journal = (cache_entry(self.cache, kind, key) for kind in ("simulation", "journal"))
        entry.ensure(lambda folder: write_states(subject, texts, journal.folder, folder, self._named(model)))
        return entry

    def _key(self, model: Simulated, subject: Subject, texts: tuple[Text, ...]) -> str:
        how = asdict(subject) | {"folder": None, "context": self.architecture.rope_factors(subject.context)}
        return input_key("simulation", model.fingerprint, how, [[text.tokens, text.start] for text in texts])

    def _named(self, model: Simulated) -> Progress:
        return lambda done, total, unit: self.progress(done, total, f"{unit} ({model.role})")
