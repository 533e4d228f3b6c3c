"""A cache key promises one output. `method_outputs.json` holds what each key gave, so a broken promise shows."""

import json
import os
import platform
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from kiln.core.disk import cache

HERE = Path(__file__).parent
RECORD = HERE / "method_outputs.json"
RECORD_VARIABLE = "KILN_RECORD_OUTPUTS"
WITHOUT_ARITHMETIC = ("dataset", "benchmark")
# With these, one kind of CPU always does the same arithmetic in the same order. Intel's and AMD's still differ.
REPEATABLE = {
    "ATEN_CPU_CAPABILITY": "default",
    "MKL_CBWR": "COMPATIBLE",
    "ONEDNN_MAX_CPU_ISA": "SSE41",
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "KILN_THREADS": "1",
    "KILN_KERNELS": "portable",
}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the outputs were recorded on x86")
def test_no_method_changes_its_output_under_one_version(tmp_path):
    path = os.pathsep.join([str(HERE.parent), os.environ["PYTHONPATH"]])
    command = [sys.executable, "-P", HERE / "method_outputs.py", tmp_path]
    done = subprocess.run(command, env=os.environ | REPEATABLE | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    libraries = {name: version(name).partition("+")[0] for name in ("torch", "transformers", "numpy")}
    processor = re.findall(r"(?m)^(?:vendor_id|cpu family|model)\s*: (.*)", Path("/proc/cpuinfo").read_text())[:3]
    now = {"libraries": libraries, "processor": processor, "outputs": json.loads(done.stdout)}
    then = json.loads(RECORD.read_bytes())

    def comparable(record):
        is_alike = processor == then.get("processor")
        return {key: made for key, made in record["outputs"].items() if is_alike or key.startswith(WITHOUT_ARITHMETIC)}

    if libraries == then["libraries"]:  # another torch may round otherwise
        changed = {key.split()[0] for key, made in comparable(now).items() if then["outputs"].get(key, made) != made}
        assert not changed, f"These now give other outputs. Raise the earliest one's METHOD_VERSIONS row: {changed}"
    if os.environ.get(RECORD_VARIABLE):
        RECORD.write_text(json.dumps(then := now, indent=1, sort_keys=True) + "\n")
    assert (libraries, comparable(now)) == (then["libraries"], comparable(then)), (
        f"Keys or libraries have changed. Run this test with {RECORD_VARIABLE}=1, and commit the record."
    )
    # What recordings give is the input of `scales`, whose key holds their version too.
    assert {key.split()[0] for key in now["outputs"]} == cache.METHOD_VERSIONS.keys() - {"recordings"}


def test_a_key_holds_its_own_methods_version_and_no_other(monkeypatch):
    before = {method: cache.input_key(method, "inputs") for method in cache.METHOD_VERSIONS}
    monkeypatch.setattr(cache, "KILN_VERSION", "99.0")
    monkeypatch.setitem(cache.METHOD_VERSIONS, "dataset", 1000)
    assert [method for method, key in before.items() if cache.input_key(method, "inputs") != key] == ["dataset"]
