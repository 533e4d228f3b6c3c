"""The user's own tests. They are the whole test and not a sample, so they are counted, with no interval."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import regex

from kiln.core.data.cells import tidy
from kiln.core.errors import InputError
from kiln.core.evaluation.client import Completions, RequestError
from kiln.core.progress import Progress, no_progress

Mark = Literal["right", "wrong", "cut off", "refused"]
MATCH_TIMEOUT_S = 5
_REASONING = regex.compile(r"\A(.*?</think>|\s*<think>.*)", regex.DOTALL)  # the template may have opened the block
_FENCED = regex.compile(r"```\w*\n(.*)```", regex.DOTALL)


@dataclass(frozen=True)
class Case:
    """A chat, and what its reply must do: all of the demands that are set."""

    name: str
    request: dict[str, Any]
    required: bool = False
    equals: str | None = None
    contains: tuple[str, ...] = ()
    matches: str | None = None  # anywhere in the reply
    schema: dict[str, Any] | None = None
    tool: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict)  # the call may have more


@dataclass(frozen=True)
class CaseFigures:
    names: list[str]
    required: list[bool]
    marks: dict[str, list[Mark]]  # of the candidate, and of the original and the champion where they took them

    def right(self, role: str = "candidate") -> int:
        return self.marks[role].count("right")

    def lost(self, role: str) -> list[str]:
        """The cases that this other model has right, and the candidate has not."""
        rows = zip(self.names, self.marks[role], self.marks["candidate"], strict=True)
        return [name for name, theirs, ours in rows if theirs == "right" != ours]

    @property
    def required_missed(self) -> list[str]:
        rows = zip(self.names, self.required, self.marks["candidate"], strict=True)
        return [name for name, required, mark in rows if required and mark != "right"]


def take_cases(
    server: Completions, cases: Sequence[Case], max_tokens: int, progress: Progress = no_progress
) -> list[Mark]:
    """Greedily and one at a time, so that a rerun gives the same marks."""
    marks: list[Mark] = []
    for case in cases:
        progress(len(marks), len(cases), "cases")
        try:
            choice = server.chat(case.request, max_tokens=max_tokens)["choices"][0]
        except RequestError as error:
            if not error.is_refusal or error.status >= 500:  # which may pass, and so must not be cached
                raise
            marks.append("refused")
        else:
            miss: Mark = "cut off" if choice.get("finish_reason") == "length" else "wrong"
            marks.append("right" if is_right(case, choice.get("message") or {}) else miss)
    return marks


def is_right(case: Case, message: dict[str, Any]) -> bool:
    reply = tidy(_REASONING.sub("", message.get("content") or "", count=1))
    calls = [call.get("function") or {} for call in message.get("tool_calls") or ()]
    try:
        return (
            case.equals in (None, reply)
            and all(text in reply for text in case.contains)
            and (case.matches is None or bool(regex.search(case.matches, reply, timeout=MATCH_TIMEOUT_S)))
            and (case.schema is None or _fits(case, reply))
            and (case.tool is None or any(_is_the_call(case, call) for call in calls))
        )
    except TimeoutError:
        raise InputError(
            f"The pattern of {case.name} takes over {MATCH_TIMEOUT_S} s on a reply. Simplify it."
        ) from None


def _fits(case: Case, reply: str) -> bool:
    from jsonschema import Draft202012Validator
    from jsonschema.validators import validator_for
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    try:
        value = json.loads(fenced[1] if (fenced := _FENCED.fullmatch(reply)) else reply)
        # An empty registry, or a reference would be fetched.
        return bool(validator_for(case.schema, Draft202012Validator)(case.schema, registry=Registry()).is_valid(value))
    except (ValueError, RecursionError):
        return False
    except Unresolvable:
        raise InputError(f"The schema of {case.name} refers to a part that it lacks. Correct its $ref.") from None


def _is_the_call(case: Case, call: dict[str, Any]) -> bool:
    try:
        given = json.loads(call.get("arguments") or "{}")
    except (ValueError, RecursionError):
        return False
    return call.get("name") == case.tool and isinstance(given, dict) and case.arguments.items() <= given.items()
