"""An outcome in a few labelled lines, for the terminal and for the run's page in Prefect."""

import shlex
from collections.abc import Sequence

from kiln.core.bundle.estimate import layout_flags
from kiln.core.numerics.devices import DEVICES
from kiln.core.progress import duration, gigabytes
from kiln.flows.outcome import Outcome

Line = tuple[str, str]


def summary(outcome: Outcome, kiln: str = "kiln", more: Sequence[Line] = ()) -> str:
    """`kiln` is the command as it is typed."""
    is_refused = outcome.next_step and not outcome.passed
    step = [("Next", kiln + str(outcome.next_step).removeprefix("kiln"))] if is_refused else []
    lines = *_needs(outcome), *_trials(outcome), *_figures(outcome), *_products(outcome, kiln), *more, *step
    return "\n".join([_headline(outcome), *(f"  {label:<9} {text}" for label, text in lines)])


def _headline(outcome: Outcome) -> str:
    subject = f"{outcome.model} for {DEVICES[outcome.target].label}"
    if outcome.verdict:
        return f"{outcome.verdict.upper()}: {subject}" + (
            ", which is faithful and needs approval" if outcome.waits else ""
        )
    if outcome.tree:
        return f"Calibrated {subject}"
    if outcome.bundle:
        return f"Prepared {subject}; not benchmarked"
    return f"Planned {subject}" if list(outcome.stages) == ["plan"] else f"Measured {subject}"


def _needs(outcome: Outcome) -> list[Line]:
    if list(outcome.stages) != ["plan"]:
        return []
    needs = outcome.estimate
    verdict = "It fits on those asked for." if needs.fits else "It does NOT fit on those asked for."
    original = [("", "the original does NOT fit on them, and a benchmark on Gaudi serves it there too")]
    return [
        ("Model", f"{needs.parameters / 1e9:,.2f} billion parameters, {gigabytes(needs.source_bytes)}"),
        ("Bundle", f"about {gigabytes(needs.bundle_bytes)}"),
        ("Cards", f"{needs.saving} {verdict}"),
        *(original if needs.fits and not needs.original_fits else []),
        ("", f"{'requests at once':<18}{'quantized':>11}{'original':>11}"),
        *(
            ("", f"{layout_flags(one.tp, one.pp):<18}{one.requests:>11,}{one.original_requests:>11,}")
            for one in needs.capacity
        ),
        *_costs(outcome),
    ]


def _costs(outcome: Outcome) -> list[Line]:
    def row(stage: str, time: str, memory: str, disk: str) -> Line:
        return "", f"{stage:<12}{time:>10}{memory:>11}{disk:>11}"

    costs = outcome.forecast.values()
    times = [cost.seconds for cost in costs if cost.seconds is not None]
    total = ("" if len(times) == len(costs) else "over ") + duration(sum(times))
    return [
        ("Costs", f"on this host, with the backend {outcome.backend}, if nothing is reused"),
        row("stage", "time", "memory", "disk"),
        *(
            row(
                stage,
                "unknown" if one.seconds is None else duration(one.seconds),
                gigabytes(one.memory_bytes),
                gigabytes(one.disk_bytes),
            )
            for stage, one in outcome.forecast.items()
        ),
        row(
            "in all",
            total,
            gigabytes(max(one.memory_bytes for one in costs)),
            gigabytes(sum(one.disk_bytes for one in costs)),
        ),
    ]


def _trials(outcome: Outcome) -> list[Line]:
    lines: list[Line] = []
    for number, one in enumerate(outcome.trials, 1):
        mark = (", the choice" if one.verdict == "pass" else ", the nearest miss") if one.chosen else ""
        text = f"{number}. {one.label}: {one.size_ratio:.2f} of BF16, KL {one.kl:.4f}, {one.verdict}{mark}"
        lines.append(("" if lines else "Trials", text))
    return lines


def _figures(outcome: Outcome) -> list[Line]:
    notes = outcome.figures.findings.notes if outcome.figures else []
    lines = [
        (label if index == 0 else "", text)
        for label, texts in (("Gate", outcome.reasons), ("Cause", outcome.causes), ("Notes", notes))
        for index, text in enumerate(texts)
    ]
    if not (outcome.figures and outcome.engine):
        return lines
    if quality := outcome.figures.quality:
        perplexity = f"perplexity {quality.original_perplexity:.4g} -> {quality.candidate_perplexity:.4g}"
        lines.append(("Quality", f"{perplexity}, over {quality.positions:,} tokens"))
    from kiln.serving.backends import BACKENDS

    caveat = "" if BACKENDS[outcome.backend].on_cards else "; not Gaudi figures"
    if not outcome.figures.candidate:
        return [*lines, ("Backend", f"{outcome.backend} ({outcome.engine.hardware}{caveat})")]
    lines.append(("Speed", f"on the {outcome.backend} backend ({outcome.engine.hardware}{caveat})"))
    for role, speed in (("original", outcome.figures.original), ("candidate", outcome.figures.candidate)):
        if speed:
            timings = f"first token {speed.ttft_ms:.0f} ms, then {speed.tpot_ms:.1f} ms a token"
            lines.append(("", f"{role:<9} {timings}, {speed.output_tokens_per_s:.0f} tokens/s in all"))
    return lines


def _products(outcome: Outcome, kiln: str) -> list[Line]:
    lines = []
    if outcome.tree:
        from kiln.core.inc.tree import quant_config_path

        config = shlex.quote(str(quant_config_path(outcome.tree, DEVICES[outcome.target])))
        lines.append(("Files", f"{outcome.tree}, for {' or '.join(map(str, outcome.card_counts))} card(s)"))
        lines.append(("Serve", f"QUANT_CONFIG={config} vllm serve {shlex.quote(outcome.model)} --quantization inc ..."))
    if outcome.report:
        lines.append(("Report", str(outcome.report)))
    if outcome.handed_over_to:
        lines.append(("Next", f"the flow run {outcome.handed_over_to} benchmarks and promotes it"))
    if outcome.bundle:
        lines.append(("Bundle", str(outcome.bundle)))
        if outcome.fp8_share or outcome.int4_share:
            from kiln.core.bundle.shares import Shares

            shares = Shares(outcome.fp8_share, outcome.int4_share).described
            lines += [(f"In {label}", share) for label, share in shares.items()]
        if outcome.release:
            lines.append(("Registry", f"{outcome.release.name}, version {outcome.release.version}, is the champion"))
        elif waiting := outcome.challenger:
            lines.append(("Registry", f"{waiting.name}, version {waiting.version}, waits as the challenger"))
        elif outcome.verdict:
            lines.append(("Registry", "not promoted"))
        address = outcome.release.uri if outcome.release else str(outcome.bundle)
        if outcome.verdict != "fail":
            lines.append(("Serve", f"{kiln} serve {shlex.quote(address)}"))
        if outcome.release:
            lines.append(("Ship", f"{kiln} export {shlex.quote(address)} -o DIR"))
    return lines
