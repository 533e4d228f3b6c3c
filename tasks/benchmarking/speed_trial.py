"""Set a candidate's speed beside the champion's. A record decides only a clear pass; anything else is timed again."""

from dataclasses import replace

from kiln.core.evaluation.findings import Findings
from kiln.core.evaluation.gate import speed_checks
from kiln.core.evaluation.slowdown import SpeedRecord, slowdowns_from_records, slowdowns_side_by_side
from kiln.tasks.benchmarking.served_model import ServedModel, time_together

MOST_ROUNDS = 3


def compare_speed(
    findings: Findings, candidate: ServedModel, champion: ServedModel | None, record: SpeedRecord | None
) -> None:
    """Add the slowdowns to `findings`, from the champion's server, its record under like conditions, or both."""
    limits, repeats = candidate.plan.recipe.gate, 2 * candidate.plan.recipe.benchmark.repeats

    def verdicts() -> set[str]:
        return {check.verdict for check in speed_checks(findings.slowdowns, limits)}

    how = "the champion's record"
    if record:
        findings.speeds["champion"] = record
        findings.slowdowns = slowdowns_from_records(findings.speeds["candidate"], record)
        # Under a new engine the champion would be as slow as the candidate, and so hide what the engine costs.
        champion = champion if record.software == candidate.engine.software else None
    rounds: list[list[SpeedRecord]] = []
    while verdicts() != {"pass"} and (not rounds or (len(rounds) < MOST_ROUNDS and "fail" not in verdicts())):
        candidate.boot()
        together = champion is not None and champion.has_room()
        if champion and not together:
            (ours,) = time_together([candidate], repeats)
            candidate.stop()
            rounds.append([ours, *time_together([champion], repeats)])
            champion.stop()
        else:
            rounds.append(time_together([candidate, *filter(None, [champion])], repeats))
        findings.speeds |= dict(zip(("candidate", "champion"), map(_pooled, zip(*rounds, strict=True)), strict=False))
        ours, theirs = findings.speeds["candidate"], findings.speeds["champion"]
        findings.slowdowns = (
            slowdowns_side_by_side(ours.timed, theirs.timed) if together else slowdowns_from_records(ours, theirs)
        )
        how = "the champion's server, in turns" if together else "the champion's server" if champion else how
    count = len(findings.speeds["candidate"].timed[0].by_repeat)
    findings.notes.append(f"Speed was set beside {how}, over {count} repeats.")


def _pooled(records: tuple[SpeedRecord, ...]) -> SpeedRecord:
    """The repeats of all rounds, with the latencies of the last."""
    timed = [
        replace(rounds[-1], by_repeat=[speed for one in rounds for speed in one.by_repeat])
        for rounds in zip(*(record.timed for record in records), strict=True)
    ]
    return replace(records[-1], timed=timed, machine_s=[seconds for one in records for seconds in one.machine_s])
