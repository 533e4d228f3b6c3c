import json
import os
import subprocess
import sys
from importlib.metadata import version

from kiln.kernels.registry import supported_variants


def doctor(*flags, cpus=None, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("KILN_")}
    return subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "kiln.cli.main", "doctor", *flags],
        env=inherited | variables,
        preexec_fn=cpus and (lambda: os.sched_setaffinity(0, cpus)),
        capture_output=True,
        text=True,
    )


def test_it_reports_versions_and_the_fastest_kernels_without_importing_torch():
    result = doctor("--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["problems"]) == (0, [])
    assert report["versions"]["torch"] == version("torch")
    assert report["kernels"]["variant"] == supported_variants()[0]
    assert (report["kernels"]["fallback"] is None) == (len(supported_variants()) > 1)
    assert not {"torch", "vllm"} & {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


def test_it_names_a_fallback():
    assert "portable (a fallback: " in doctor(KILN_KERNELS="portable").stdout


def test_threads_follow_affinity():
    report = json.loads(doctor("--json", cpus={min(os.sched_getaffinity(0))}).stdout)
    assert report["cpu"]["allowed"] == report["kernels"]["threads"] == 1


def test_a_bad_setting_is_a_problem_beside_the_rest():
    result = doctor(KILN_KERNELS="sse9")
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert result.stdout.count("KILN_KERNELS=sse9 cannot run on this CPU") == 1
    assert version("torch") in result.stdout
