"""A running server of the original, as the reference that scores another server's tokens."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kiln.core.errors import InputError
from kiln.core.evaluation.benchmarked import Reference
from kiln.core.evaluation.cases import Case, Mark, take_cases
from kiln.core.evaluation.connection import Endpoint, server_address
from kiln.core.evaluation.generation import Grade, Reply, grade_replies
from kiln.core.evaluation.loads import case_tokens
from kiln.core.evaluation.quality import scoring_options
from kiln.core.evaluation.task_scores import Tasks, TaskScores, score_tasks
from kiln.core.progress import Progress
from kiln.core.recipe import Benchmark

URL_VARIABLE = "KILN_REFERENCE_URL"
AT_URL = "the server at the reference URL"


@dataclass
class RemoteReference(Reference):
    endpoint: Endpoint
    tokenizer: Path | None
    limit: int  # the context that is judged
    config: Benchmark
    progress: Progress
    label: str = AT_URL

    def grade(self, replies: Sequence[Reply]) -> list[Grade]:
        return grade_replies(self.endpoint.client, replies, self.progress)

    def take(self, cases: Sequence[Case]) -> list[Mark]:
        return take_cases(self.endpoint.client, cases, case_tokens(self.config, self.limit), self.progress)

    def solve(self, tasks: Tasks) -> TaskScores:
        return score_tasks(self.endpoint.client, tasks, self.tokenizer, self.limit, self.config.concurrency)


def reference_url() -> str | None:
    """The operator's. It is no key of a recipe: whoever fills in a form must not choose where held-out text goes."""
    if not (named := os.environ.get(URL_VARIABLE, "").strip()):
        return None
    try:
        return server_address(named)
    except InputError as error:
        raise InputError(f"{URL_VARIABLE} cannot be used. {error}") from None


def check_reference(endpoint: Endpoint, context: int) -> None:
    """Refuse a server that could not score texts of that many tokens."""
    if endpoint.limit and endpoint.limit < context:
        raise InputError(
            f"The reference takes {endpoint.limit:,} tokens, and {context:,} are to be judged. "
            "Raise its --max-model-len, or judge shorter contexts."
        )
    if why := endpoint.client.why_withheld:
        raise InputError(f"The reference must give logprobs for a prompt, and is not asked for them. {why}")
    if not scoring_options(endpoint.client, 1):
        raise InputError("The reference gives no logprobs for a prompt. Name a vLLM that does with --reference-url.")
