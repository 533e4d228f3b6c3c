"""What the stage `benchmark` gives."""

from dataclasses import dataclass, field

from kiln.core.choices import KvCache
from kiln.core.evaluation.findings import Findings
from kiln.core.evaluation.quality import Quality
from kiln.core.evaluation.report import Example
from kiln.core.evaluation.speed import Speed


@dataclass(frozen=True)
class Figures:
    """The headline figures, and all the findings behind them."""

    quality: Quality | None  # None if a server gives no logprobs
    original: Speed | None  # None if the fork serves. This and the next are None on a backend that is not timed
    candidate: Speed | None
    findings: Findings = field(default_factory=Findings, compare=False)
    champion_version: int | None = field(default=None, compare=False)
    examples: list[Example] = field(default_factory=list, compare=False)
    kv_cache: KvCache = field(default="bf16", compare=False)  # as the candidate was served
