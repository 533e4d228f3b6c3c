import gzip
import json
import os
import time
from datetime import UTC, datetime

import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kiln.core.data.sources import resolve_source
from kiln.core.drift.schedule import check_schedule
from kiln.core.drift.traffic import read_traffic, write_rows
from kiln.core.errors import InputError
from kiln.core.recipe import Recipe, changed

NOW, DAY = time.time(), 86_400


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def read(folder, most=100, **options):
    return read_traffic(str(folder), 24, most, folder, **options)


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
    (tmp_path / "c.jsonl.gz").write_bytes(gzip.compress(lines(*[good[3]] * 3).encode())[:-8])
    (tmp_path / "d.bin").write_bytes(b"\0private\1")
    traffic = read(tmp_path, least=4)
    assert sorted(traffic.rows) == [f"private {n}" for n in range(4)] and traffic.unreadable == 3
    expected = ("a.jsonl has 3 record", "b.jsonl is still being written", "c.jsonl.gz could not", "d.bin could not")
    assert [note.startswith(start) for note, start in zip(traffic.notes, expected, strict=True)] == [True] * 4
    assert "private" not in str(traffic.notes)


PROMPTS = [f"request {n} {n**7:x}" for n in range(1000)]
JSONL = [lines({"prompt": prompt}).encode() for prompt in PROMPTS]
CSV = [b"id,prompt\n", *(f"{n},{prompt}\n".encode() for n, prompt in enumerate(PROMPTS))]
BANNERS = [b"[INFO] start\n", b"=====\n", b"Listening, at last\n"]
DAMAGED = {
    "bad byte.jsonl": [*JSONL[:900], '{"prompt": "é'.encode() + b'\xff"}\n', *JSONL[900:]],
    "bad byte.csv": [*CSV[:900], "7,é".encode() + b"\xff\n", *CSV[900:]],
    "nuls first.log": [b"\0" * 3_000_000, *JSONL],
    "nuls first.csv": [b"\0" * 100, *CSV],
    "nuls last.jsonl": [*JSONL, b"\0" * 100],
    "crash.jsonl": [*JSONL[:5], b'{"prompt": "cu', b"\0" * 100, *JSONL[5:]],
    "banner.jsonl": [BANNERS[0], *JSONL],
    "banners.txt": [*BANNERS, *JSONL],
    "chatter.log": [line for record in JSONL for line in (*BANNERS, record)],
    "no trailer.jsonl.gz": [gzip.compress(b"".join(JSONL))[:-8]],
    "no trailer.csv.gz": [gzip.compress(b"".join(CSV))[:-8]],
    "extra cell.csv": [CSV[0], b"0,one,two\n", *CSV[1:]],
    "stray quote.csv": [CSV[0], b'0,"one" two\n', *CSV[1:]],
}
UNREADABLE = {
    "other heading.csv": ([b"id,input\n", *CSV[1:]], "#column=NAME"),
    "one line.jsonl": ([b'{"prompt": no}\n'], "not valid JSON"),
    "prefixed.txt": ([b"INFO " + line for line in JSONL], "not valid JSON"),
    "cut early.jsonl.gz": ([gzip.compress(b"".join(JSONL[:3]))[:-8]], "unfinished gzip"),
    "few left.jsonl": ([*JSONL[:3], *[b'{"input": "a"}\n'] * 13], "Too few requests can be read"),
}


@pytest.mark.parametrize("name", DAMAGED)
def test_damage_costs_only_the_bad_records(name, tmp_path):
    (tmp_path / name).write_bytes(b"".join(DAMAGED[name]))
    assert sorted(read(tmp_path, 1000).rows) == sorted(PROMPTS)


@pytest.mark.parametrize("name", UNREADABLE)
def test_unreadable_traffic_is_never_no_traffic(name, tmp_path):
    parts, cause = UNREADABLE[name]
    (tmp_path / name).write_bytes(b"".join(parts))
    with pytest.raises(InputError, match=cause):
        read(tmp_path)


def test_a_few_readable_requests_do_not_stand_for_a_large_unreadable_log(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(b"".join(JSONL[:20]))
    (tmp_path / "b.csv").write_bytes(b"".join([b"id,input\n", *CSV[1:]]))
    with pytest.raises(InputError, match=r"Most of the traffic cannot be read\. b\.csv"):
        read(tmp_path)
    assert read_traffic(f"{tmp_path}#files=a*", 24, 100, tmp_path).requests == 20


def test_a_quiet_log_is_no_error(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(BANNERS[0] + lines({"ts": NOW - 2 * DAY, "prompt": "old"}).encode())
    (tmp_path / "b.jsonl").write_text('{"prompt": "unfin')
    (tmp_path / "c.csv").write_bytes(CSV[0])
    assert read(tmp_path).requests == 0


def test_logs_behind_a_link_are_found_and_a_pattern_must_match_one(tmp_path):
    (tmp_path / "disk").mkdir()
    (tmp_path / "disk" / "a.jsonl").write_bytes(JSONL[0])
    (logs := tmp_path / "logs").mkdir()
    (logs / "host").symlink_to(tmp_path / "disk")
    (logs / "loop").symlink_to(logs)
    assert read(logs).requests == 1
    with pytest.raises(InputError, match="None of the 1 logs"):
        read_traffic(f"{logs}#files=*.csv", 24, 100, tmp_path)


def test_a_time_that_cannot_be_read_never_becomes_the_files(tmp_path):
    (log := tmp_path / "a.jsonl").write_bytes(b"".join(JSONL) + lines({"ts": "last spring", "prompt": "a"}).encode())
    assert (read(tmp_path).requests, read(tmp_path).unreadable) == (1000, 1)
    log.write_bytes(b"".join(JSONL) + lines({"ts": "last spring", "prompt": "a"}).encode() * 16)
    with pytest.raises(InputError, match="its 'ts' cannot be read as a date"):
        read(tmp_path)
    log.write_bytes(b"".join(JSONL) + lines({"ts": "03/04/2025", "prompt": "old"}).encode())
    with pytest.raises(InputError, match=r"line 1001: .*#dates=dmy"):
        read(tmp_path)
    assert read_traffic(f"{tmp_path}#dates=dmy", 24, 100, tmp_path).requests == 1000


@pytest.mark.parametrize("zone", [None, "UTC"])
@pytest.mark.parametrize("writer", ["parquet", "pickle"])
def test_a_column_of_times_in_a_table(writer, zone, tmp_path):
    times = pandas.to_datetime([int(NOW), int(NOW) - 2 * DAY], unit="s").tz_localize(zone)
    getattr(pandas.DataFrame({"created": times, "prompt": ["new", "old"]}), f"to_{writer}")(tmp_path / f"a.{writer}")
    assert read(tmp_path).rows == ["new"]


def test_a_field_that_kiln_cannot_guess_is_named_with_the_files(tmp_path):
    for name in ("mine", "other"):
        (tmp_path / f"{name}.log").write_text(lines(*({"asked": f"{name} {n}", "said": "no"} for n in range(8))))
    with pytest.raises(InputError, match="#column=NAME"):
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
    ],
)
def test_a_schedule_that_could_not_work_is_refused(tmp_path, changes, message):
    recipe = changed(Recipe(model="m", name="n"), {"schedule.cron": "0 3 * * 1", "schedule.traffic": str(tmp_path)})
    check_schedule(recipe, "recipe.yaml")
    with pytest.raises(InputError, match=message):
        check_schedule(changed(recipe, changes), "recipe.yaml")


def test_an_address_with_a_login_is_refused(tmp_path):
    with pytest.raises(InputError, match="holds a login"):
        read_traffic("s3://key:secret@bucket/logs", 24, 100, tmp_path)
