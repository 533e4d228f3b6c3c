"""Findings under flat names, the same in every run, so that runs can be compared."""

import re
from collections.abc import Mapping
from dataclasses import asdict

from kiln.core.evaluation.findings import FIXED, Findings
from kiln.core.evaluation.loads import MIXED
from kiln.core.evaluation.slowdown import SpeedRecord
from kiln.core.numerics.intervals import Interval


def flat_metrics(findings: Findings) -> dict[str, float]:
    metrics: dict[str, float | None] = {}
    for name, comparison in findings.comparisons.items():
        prefix = _prefix(name)
        if quality := comparison.quality:
            metrics |= {f"{prefix}/{key}": value for key, value in vars(quality).items() if key != "intervals"}
        if greedy := comparison.greedy:
            figures = {"greedy_agreement": greedy.agreement, "greedy_diverged": greedy.diverged}
            metrics |= _values(prefix, figures)
        metrics |= _values(prefix, {"decode_kl": comparison.decoding_kl})
    for name, generated in findings.generation.items():
        for when, graded in (("generated", generated.alone), ("concurrent", generated.under_load)):
            figures = {f"{when}_top1_agreement": graded.top1_agreement, f"{when}_shortfall": graded.shortfall}
            metrics |= _values(_prefix(name), figures)
        metrics |= _values(_prefix(name), {"champion_added_shortfall": generated.over_champion})
    for name, loaded in findings.under_load.items():
        metrics |= _values(_prefix(name), {"load_agreement": loaded.agreement, "load_kl": loaded.kl})
    for name, found in findings.against_champion.items():
        metrics |= _values(_prefix(name), {f"champion_{key}": value for key, value in vars(found).items()})
    metrics |= {f"quality/engine_error_{part}": ratio for part, ratio in findings.engine_errors.items()}
    if cases := findings.cases:
        metrics |= {f"cases/{role}": cases.right(role) / len(cases.names) for role in cases.marks}
    metrics["quality/samples"] = findings.samples or None
    for task in findings.tasks:
        key = re.sub(r"[^\w/.-]", "_", task.name)  # MLflow refuses lm-eval's commas and brackets
        metrics |= {f"tasks/{key}/original": task.original, f"tasks/{key}/candidate": task.candidate}
    for role, record in findings.timed.items():
        # The backend is in the name, so that no chart can show a CPU's figure as a Gaudi's.
        metrics |= {f"speed_{record.backend}/{role}_{key}": value for key, value in _speeds(record, role).items()}
        metrics |= _values(f"speed_{record.backend}", {f"slowdown_{k}": v for k, v in findings.slowdowns.items()})
    return {key: value for key, value in metrics.items() if value is not None}


def length_series(findings: Findings) -> dict[str, dict[int, float]]:
    """KL by context length, as series whose step is a band's longest context."""
    return {
        f"{_prefix(name)}/kl_by_length": {band.longest: band.kl.value for band in comparison.bands}
        for name, comparison in findings.comparisons.items()
        if comparison.bands
    }


def _prefix(held_out: str) -> str:
    return "quality" if held_out == FIXED else f"quality_{held_out}"


def _values(prefix: str, figures: Mapping[str, Interval | None]) -> dict[str, float]:
    return {f"{prefix}/{key}": found.value for key, found in figures.items() if found}


def _speeds(record: SpeedRecord, role: str) -> dict[str, float | None]:
    mixed = [timed for timed in record.timed if timed.load.workload == MIXED]
    figures = asdict(mixed[-1].speed) | {
        key: getattr(record, key) for key in ("boot_s", "engine_warm_up_s", "warm_up_s")
    }
    for timed in record.timed if role == "candidate" else ():
        load = f"{timed.load.workload}_c{timed.load.concurrency}"
        figures[f"{load}/output_tokens_per_s"] = timed.output_tokens_per_s
        for latency in ("ttft_ms", "tpot_ms", "itl_ms"):
            figures |= {f"{load}/{kind}_{latency}": ms for kind, ms in asdict(getattr(timed, latency)).items()}
    return figures
