import gzip
import json
import os
import time
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kiln.core.calibration.datasets.sources import resolve_source
from kiln.core.drift.schedule import check_schedule
from kiln.core.drift.traffic import read_traffic, write_rows
from kiln.core.errors import InputError
from kiln.core.recipe import Recipe, changed

NOW, DAY = time.time(), 86_400


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def read(folder, most=100):
    return read_traffic(str(folder), 24, most, folder)


def test_the_window_goes_by_a_records_time_and_else_by_its_files(tmp_path):
    def stamps(moment):
        return [moment, int(moment * 1000), str(moment), datetime.fromtimestamp(moment, UTC).isoformat()]

    records = [
        {"ts": stamp, "prompt": f"{age} {n}"} for age in (0, 2) for n, stamp in enumerate(stamps(NOW - age * DAY))
    ]
    (tmp_path / "requests.log").write_text(lines(*records, {"time": 0.3, "prompt": "0 a duration"}))
    (tmp_path / "table.csv").write_text(f"Created,Prompt\n{NOW},0 from a table\n{NOW - 2 * DAY},2 from a table\n")
    (tmp_path / "old.jsonl").write_text(lines({"prompt": "2 unstamped"}))
    os.utime(tmp_path / "old.jsonl", (0, NOW - 2 * DAY))
    traffic = read(tmp_path)
    assert (traffic.files, traffic.notes, [row[0] for row in traffic.rows]) == (2, [], ["0"] * 6)


def test_logs_in_any_state_are_read_and_never_quoted(tmp_path):
    good = [{"prompt": f"private {n}"} for n in range(4)]
    (tmp_path / "a.jsonl").write_text('vate"}\n' + lines(good[0], {"private": 1}, {"prompt": {"private": 2}}, good[1]))
    (tmp_path / "b.jsonl").write_text(lines(good[2]) + '{"prompt": "private')
    (tmp_path / "c.jsonl.gz").write_bytes(gzip.compress(lines(*[good[3]] * 3).encode())[:-9])
    (tmp_path / "d.bin").write_bytes(b"\0private\1")
    traffic = read(tmp_path)
    assert set(traffic.rows) >= {"private 0", "private 1", "private 2"} and traffic.unreadable == 3
    expected = ("a.jsonl has 3 record", "b.jsonl is still being written", "c.jsonl.gz could not", "d.bin could not")
    assert [note.startswith(start) for note, start in zip(traffic.notes, expected, strict=True)] == [True] * 4
    assert "private" not in str(traffic.notes)


def test_a_field_that_kiln_cannot_guess_is_named_with_the_files(tmp_path):
    for name in ("mine", "other"):
        (tmp_path / f"{name}.log").write_text(lines(*({"asked": f"{name} {n}", "said": "no"} for n in range(8))))
    with pytest.raises(InputError, match="any of the 16 records"):
        read(tmp_path)
    traffic = read_traffic(f"{tmp_path}#column=asked,files=mine*", 24, 100, tmp_path)
    assert sorted(traffic.rows) == [f"mine {n}" for n in range(8)]


@given(st.lists(st.integers(0, 60), max_size=80), st.integers(1, 9))
def test_the_sample_is_bounded_and_no_request_ever_changes_sides(tmp_path_factory, numbers, most):
    folder = tmp_path_factory.mktemp("logs")
    (folder / "log.jsonl").write_text(lines(*({"prompt": f"request {n}"} for n in numbers)))
    few, all_of_them = read(folder, most), read(folder)
    assert (few.calibration, few.held_out) == (all_of_them.calibration[:most], all_of_them.held_out[:most])
    assert sorted(all_of_them.rows) == sorted({f"request {n}" for n in numbers})


def test_a_chat_with_tools_survives_its_copy(tmp_path):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"x": "é"}'}}
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": [call]}]
    body = {"messages": messages, "tools": [{"type": "function", "function": {"name": "f"}}]}
    (tmp_path / "log.jsonl").write_text(lines({"body": body}))
    write_rows(tmp_path / "copy.jsonl", rows := read(tmp_path).rows)
    assert rows[0].tools and [found for _, found in resolve_source(str(tmp_path / "copy.jsonl")).rows()] == [rows]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": None}, "needs name"),
        ({"schedule.cron": "every day"}, "cannot be used"),
        ({"schedule.cron": "0 0 31 2 *"}, "cannot be used"),
        ({"schedule.cron": "0 0 3 * * *"}, "five fields"),
        ({"schedule.timezone": "Mars/Base"}, "no time zone"),
        ({"schedule.traffic": "no/such/folder"}, "does not exist"),
        ({"schedule.traffic": "s3://key:secret@bucket/logs"}, "holds a login"),
    ],
)
def test_a_schedule_that_could_not_work_is_refused(tmp_path, changes, message):
    recipe = changed(Recipe(model="m", name="n"), {"schedule.cron": "0 3 * * 1", "schedule.traffic": str(tmp_path)})
    check_schedule(recipe, "recipe.yaml")
    with pytest.raises(InputError, match=message):
        check_schedule(changed(recipe, changes), "recipe.yaml")
