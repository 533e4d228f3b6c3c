import json

import pytest

from kiln.core.errors import InputError
from kiln.core.evaluation import cases as case_module
from kiln.core.evaluation.case_file import read_cases
from kiln.core.evaluation.cases import CaseFigures, is_right
from kiln.core.evaluation.findings import Findings
from kiln.core.evaluation.gate import judge
from kiln.core.recipe import Gate

TOOLS = [{"type": "function", "function": {"name": "order"}}]
PRICE = {"type": "object", "required": ["price"], "properties": {"price": {"type": "number"}}}


@pytest.fixture
def read(tmp_path):
    def read(*rows):
        (file := tmp_path / "cases.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return read_cases(str(file))

    return read


def call(name, arguments):
    return {"content": None, "tool_calls": [{"function": {"name": name, "arguments": arguments}}]}


@pytest.mark.parametrize(
    ("demand", "right", "wrong"),
    [
        ({"equals": "Four."}, " Four.\n", ["four.", "Four. Yes.", ""]),
        ({"contains": "Paris"}, "<think>Hm.</think>Paris", ["<think>Paris?</think>Lyon", "<think>Paris"]),
        ({"expected": 0}, "0", ["10"]),
        ({"contains": ["9", "17"]}, "From 9 to 17.", ["From 9."]),
        ({"matches": r"^\d+ euros?$"}, "3 euros", ["About 3 euros"]),
        ({"schema": PRICE}, '```json\n{"price": 3}\n```', ['{"price": "3"}', "3 euros", "[" * 100_000]),
        ({"contains": "a", "matches": "b"}, "ab", ["a", "b"]),
        (
            {"tools": TOOLS, "tool": "order", "arguments": {"count": 2}},
            call("order", '{"count": 2, "item": "tea"}'),
            [call("order", '{"count": 3}'), call("other", '{"count": 2}'), call("order", "{"), "order(count=2)"],
        ),
    ],
)
def test_a_reply_must_meet_every_demand(read, demand, right, wrong):
    (case,) = read({"prompt": "Q"} | demand)
    marks = [is_right(case, {"content": reply} if isinstance(reply, str) else reply) for reply in (right, *wrong)]
    assert marks == [True] + [False] * len(wrong)


def test_a_spreadsheet_gives_the_same_cases(read, tmp_path):
    clean = read(
        {"name": "hours", "system": "Shop.", "prompt": "When?", "contains": ["9", "17"], "required": True},
        {"name": "sum", "messages": [{"role": "user", "content": "2+2?"}], "equals": "4"},
    )
    rows = ["Name;System;Prompt ;Contains;Equals;Required;", 'hours;Shop.;When?;"[""9"", ""17""]";;TRUE;', ";;;;;;"]
    (tmp_path / "cases.csv").write_text("\r\n".join([*rows, "sum;;2+2?;;4;FALSE;"]), encoding="utf-8-sig")
    assert read_cases(str(tmp_path / "cases.csv")) == clean and clean[0].request["messages"][0]["role"] == "system"


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ({}, "demands nothing"),
        ({"equals": "a", "contain": "b"}, "column is not known"),
        ({"matches": "("}, "not a regular expression"),
        ({"schema": {"type": "numbr"}}, "not a JSON schema"),
        ({"schema": {"$ref": "other.json"}}, "does not fetch"),
        ({"tool": "order"}, "not among the case's tools"),
        ({"arguments": {"a": 1}}, "needs the name of the tool"),
        ({"contains": ["a", " "]}, "empty text"),
        ({"equals": "a", "required": "maybe"}, "neither true nor false"),
        ({"equals": "a", "messages": [{"role": "assistant", "content": "a"}]}, "ends with a reply"),
    ],
)
def test_a_case_that_could_not_fail_or_not_pass_is_refused_with_its_line(read, row, complaint):
    with pytest.raises(InputError, match=f"line 2: .*{complaint}"):
        read({"prompt": "Q", "equals": "a"}, {"prompt": "Q"} | row)


def test_a_pattern_cannot_hang_the_gate(read, monkeypatch):
    monkeypatch.setattr(case_module, "MATCH_TIMEOUT_S", 0.05)
    with pytest.raises(InputError, match="Simplify"):
        is_right(read({"prompt": "Q", "matches": "(a|aa)+$"})[0], {"content": "a" * 80 + "b"})


def verdict(required=(), limits=None, **wrong):
    marks = {role: ["wrong" if n in some else "right" for n in range(50)] for role, some in wrong.items()}
    figures = CaseFigures([f"case {n}" for n in range(50)], [n in required for n in range(50)], marks)
    return judge(Findings(cases=figures), Gate(**limits or {}))


def test_cases_are_counted():
    assert verdict(candidate=(), original=()).verdict == verdict(candidate=(1, 2), original=()).verdict == "pass"
    assert verdict(candidate=(1, 2, 3), original=(7, 8, 9)).reasons == [
        "the number of cases lost against the original is 3, but must be at most 2 (gate.max_cases_lost): "
        "case 1, case 2, case 3"
    ]
    behind = verdict(candidate=range(5), original=range(5), champion=())
    assert (behind.answer("faithful"), behind.answer("replace")) == ("pass", "fail")
    assert "required" in verdict([1], candidate=(1,), original=(1,)).reasons[0]
    assert verdict(candidate=range(50), original=range(50), limits={"min_case_score": 0}).verdict == "fail"
