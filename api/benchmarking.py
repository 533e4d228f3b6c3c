"""Benchmark a running server. Heavy libraries are imported only once the arguments have been checked."""

from __future__ import annotations

import math
import os
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from kiln.core.choices import LogprobsChoice, Verdict
from kiln.core.disk.files import check_file_writable
from kiln.core.disk.stored import load_results, save_results
from kiln.core.errors import InputError
from kiln.core.planning.recipe_file import load_recipe
from kiln.core.privacy import operator_allows_text
from kiln.core.progress import Progress, no_progress
from kiln.core.recipe import DEMO, PACKAGED_HELD_OUT, Gate, Recipe, changed, is_packaged
from kiln.serving.environment import log_only_where_asked, set_library_defaults
from kiln.tasks.servers.addresses import bypass_proxy_for_loopback

if TYPE_CHECKING:
    from kiln.core.bundle.manifest import CheckRecord
    from kiln.core.evaluation.checks import Decision
    from kiln.core.evaluation.connection import Endpoint
    from kiln.core.evaluation.endpoints import Results
    from kiln.core.evaluation.findings import Findings


@dataclass(frozen=True)
class BenchResult:
    model: str  # as the server calls it
    perplexity: float | None  # None without a tokenizer or logprobs
    task_scores: dict[str, float]
    findings: Findings  # speeds, and every comparison
    decision: Decision | None  # the gate's checks; None if there was nothing to compare with

    @property
    def verdict(self) -> Verdict | None:
        return self.decision.verdict if self.decision else None

    @property
    def reasons(self) -> list[str]:
        """The checks that gave the verdict."""
        return self.decision.reasons if self.decision else []

    @property
    def checks(self) -> list[CheckRecord]:
        return list(self.decision.records) if self.decision else []

    @property
    def causes(self) -> list[str]:
        """What may lie behind a verdict other than pass."""
        return list(self.decision.causes) if self.decision else []


def bench(
    url: str,
    *,
    recipe: Recipe | str | Path | None = None,
    model: str | None = None,
    tokenizer: str | Path | None = None,
    original: str | Path | None = None,
    champion: str | Path | None = None,
    reference_url: str | None = None,
    logprobs: LogprobsChoice = "auto",
    eval_data: str | Path | None = None,
    save: str | Path | None = None,
    report: str | Path | None = None,
    progress: Progress = no_progress,
    **settings: Any,
) -> BenchResult:
    """Measure the quality and speed of an OpenAI-compatible server, as `kiln bench` does.

    With `original` or `champion`, each a URL or a file that `save` wrote, the gate judges. Its refusal is a verdict,
    not an error. The benchmark and the limits are the recipe's, by default the quick ones. Any further keyword sets
    that key of the recipe's `benchmark`, as in `samples=32`. A key for the servers goes in VLLM_API_KEY.

    `reference_url` is a server of the original; in a comparison it defaults to KILN_REFERENCE_URL. Where logprobs lack,
    it scores the tokens that this server generates, and the gate judges those. With `logprobs="auto"`, a server that
    a request for a prompt's logprobs might kill is sent none. "safe" says that no server is such a one, and "none" asks
    this server and the champion's for no logprobs at all.
    """
    set_library_defaults()
    log_only_where_asked()
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    from kiln.core.data.sources import resolve_source
    from kiln.core.evaluation import remote_reference
    from kiln.core.evaluation.client import ALL_LOGPROBS
    from kiln.core.evaluation.connection import connect
    from kiln.core.evaluation.endpoints import FORMAT_VERSION, Results, benchmark_endpoints
    from kiln.core.evaluation.findings import FIXED
    from kiln.core.evaluation.text_tests import TextTests
    from kiln.core.planning.inputs import plan_tests
    from kiln.serving.gaudi.flat_states import spare_if_unmended

    if not isinstance(url, str):
        raise InputError("url must be the server's address, as in http://127.0.0.1:8000.")
    if not isinstance(reference_url, str | None):
        raise InputError("reference_url must be a server's address, as in http://127.0.0.1:8001.")
    if logprobs not in get_args(LogprobsChoice):
        raise InputError(f"logprobs must be one of {', '.join(get_args(LogprobsChoice))}.")
    if original or champion:  # the variable alone asks for no verdict
        reference_url = reference_url or remote_reference.reference_url()
    recipe = _with_settings(recipe, settings if eval_data is None else settings | {"source": eval_data})
    # Never the recipe's data.source: nothing here knows which of its rows were calibrated on.
    held_out = recipe.benchmark.source or PACKAGED_HELD_OUT
    source, tests = resolve_source(held_out), TextTests(*plan_tests(recipe))
    save, report = (None if file is None else _path(file) for file in (save, report))
    for output in filter(None, (save, report)):
        check_file_writable(output)
    given = {role: side for role, side in (("original", original), ("champion", champion)) if side}
    urls = {role: str(side) for role, side in given.items() if "://" in str(side)}
    others: dict[str, Endpoint | Results] = {
        role: load_results(_path(side), Results, FORMAT_VERSION) for role, side in given.items() if role not in urls
    }
    bypass_proxy_for_loopback()  # for lm-eval's client
    with ExitStack() as clients:

        def open_endpoint(role: str, address: str, name: str | None = None) -> Endpoint:
            endpoint = connect(address, name, str(tokenizer) if tokenizer else None, os.environ.get("VLLM_API_KEY"))
            clients.enter_context(closing(endpoint.client))
            if logprobs == "none" and role in ("candidate", "champion"):
                endpoint.client.withhold(ALL_LOGPROBS, f"With --logprobs none, the {role} is asked for no logprobs.")
            elif logprobs != "safe":
                spare_if_unmended(endpoint)
            return endpoint

        candidate = open_endpoint("candidate", url, model)
        others |= {role: open_endpoint(role, address) for role, address in urls.items()}
        reference = open_endpoint("reference", reference_url) if reference_url else None
        sides = candidate, others.get("original"), others.get("champion"), reference
        found, own = benchmark_endpoints(*sides, recipe, source, tests, progress)
    if save:
        save_results(save, Results, own, FORMAT_VERSION)

    decision = _judge(found.findings, recipe.gate) if others or reference or tests.cases else None
    if report:
        from kiln.core.evaluation.report import Report, pick_examples

        # Saved results bring questions of their own, whose source is not known.
        shows_text = operator_allows_text() or (len(urls) == len(given) and is_packaged(held_out))
        examples = []
        if original and shows_text:
            examples = pick_examples(
                found.suites[FIXED], found.original[FIXED], found.candidate[FIXED], candidate.tokenizer
            )
        facts = {"Candidate": own.model} | {role.capitalize(): others[role].model for role in given}
        facts |= {"Reference": reference.model} if reference and found.graded else {}
        Report(own.model, facts, found.findings, decision, recipe.gate, examples).write_html(report)
    perplexity = own.answers.scores.perplexity if own.answers and own.answers.scores else None
    task_scores = {name: math.fsum(scores) / len(scores) for name, scores in own.tasks.items()}
    return BenchResult(own.model, perplexity, task_scores, found.findings, decision)


def _with_settings(recipe: Recipe | str | Path | None, settings: dict[str, Any]) -> Recipe:
    overrides = {
        f"benchmark.{key}": str(value) if isinstance(value, Path) else value for key, value in settings.items()
    }
    if isinstance(recipe, Recipe):
        recipe = load_recipe(None, overrides, recipe)
    else:
        quick = DEMO.model_copy(update={"gate": Gate()})  # the demo's limits suit no other model
        recipe = load_recipe(None if recipe is None else _path(recipe), overrides, quick)
    if recipe.serving.max_model_len and "long_tokens" not in settings:
        return changed(recipe, {"benchmark.long_tokens": recipe.serving.max_model_len})
    return recipe


def _path(given: object) -> Path:
    if not (given and isinstance(given, str | Path)):
        raise InputError(
            f"A file was expected, not {type(given).__name__ if given else 'an empty name'}. Give its path."
        )
    return Path(given).expanduser()


def _judge(findings: Findings, limits: Gate) -> Decision:
    from kiln.core.evaluation.diagnosis import read_symptoms
    from kiln.core.evaluation.gate import judge

    decision = judge(findings, limits)
    return replace(decision, causes=tuple(read_symptoms(findings, decision, limits)))
