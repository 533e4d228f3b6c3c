"""`kiln doctor`: what is installed, what this machine offers, and which kernels Kiln chose."""

import argparse
import json
import math
import platform
from pathlib import Path
from typing import Any

from kiln.cli.arguments import Subparsers, add_command, add_vllm_python
from kiln.core.errors import InputError, KilnError

DISTRIBUTIONS = ("gaudi-kiln", "torch", "transformers", "vllm", "vllm-gaudi", "habana-torch-plugin")
# The vector extensions worth knowing of, as Linux names them on x86 and Arm.
FEATURES = ("avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512dq", "avx512vl", "asimd", "sve")


def add_parser(subparsers: Subparsers) -> None:
    parser = add_command(subparsers, "doctor", "show versions, cards, CPU features and the kernels in use")
    add_vllm_python(parser)
    parser.set_defaults(handler=_doctor)


def _doctor(args: argparse.Namespace) -> int:
    report = _examine()
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        for label, text in _rows(report):
            print(f"{label:<21}{text}")
    return KilnError.exit_status if report["problems"] else 0


def _examine() -> dict[str, Any]:
    """One broken part does not hide the others: it becomes a problem, and its entry None."""
    from dataclasses import asdict

    from kiln.core.host.accelerators import find_cards
    from kiln.core.host.card_locks import card_use
    from kiln.serving import backends
    from kiln.serving.cpu.engine import kernel_choice
    from kiln.serving.engine_python import engine_versions, installed_version

    problems: list[str] = []
    warnings: list[str] = []
    versions = {name: installed_version(name) for name in DISTRIBUTIONS}
    kernels = cards = use = backend = None
    try:
        kernels = asdict(kernel_choice())
    except InputError as error:
        problems.append(str(error))
    try:
        versions |= {name: version for name, version in engine_versions().items() if name != "gaudi-kiln"}
        cards = find_cards()
        use = card_use() if cards else None
        backend = backends.choose_backend("auto")
        backends.find_engine(backend, None, 1)
        warnings += backends.BACKENDS[backend].warnings()
    except InputError as error:
        problems.append(str(error))
    if use and use.busy:
        held = f"Another program holds module(s) {', '.join(map(str, use.busy))}: `hl-smi` names it."
        (warnings if use.free or use.locked else problems).append(held)
    return {
        "versions": {"python": platform.python_version(), **versions},
        "cards": asdict(cards) if cards else None,
        "modules": asdict(use) if use else None,
        "backend": backend,
        "cpu": _cpu(),
        "kernels": kernels,
        "problems": list(dict.fromkeys(problems)),
        "warnings": warnings,
    }


def _cpu() -> dict[str, Any]:
    from kiln.kernels.cores import allowed_cpus, quota_in_cores

    cpuinfo, quota = Path("/proc/cpuinfo"), quota_in_cores()
    words = set(cpuinfo.read_text().split()) if cpuinfo.exists() else set()
    return {
        "architecture": platform.machine(),
        "features": [feature for feature in FEATURES if feature in words],
        "allowed": len(allowed_cpus()),
        "quota": quota if math.isfinite(quota) else None,
    }


def _rows(report: dict[str, Any]) -> list[tuple[str, str]]:
    cards, cpu, kernels = report["cards"], report["cpu"], report["kernels"]
    rows = [(name, version or "not installed") for name, version in report["versions"].items()]
    rows += [
        ("Gaudi cards", f"{cards['count']} x {cards['generation']}" if cards else "none found"),
        ("Backend", report["backend"] or "unknown"),
        ("CPU", " ".join([cpu["architecture"], *cpu["features"]])),
        ("Cores", f"{cpu['allowed']} allowed, " + (f"a quota of {cpu['quota']:g}" if cpu["quota"] else "no quota")),
    ]
    rows += [(f"Modules {state}", ", ".join(map(str, ids))) for state, ids in (report["modules"] or {}).items() if ids]
    if kernels:
        standing = f"a fallback: {kernels['fallback']}" if kernels["fallback"] else "the fastest for this CPU"
        rows += [("Kernels", f"{kernels['variant']} ({standing})"), ("Threads", str(kernels["threads"]))]
    rows += [("Warning", warning) for warning in report["warnings"]]
    return rows + [("Problem", problem) for problem in report["problems"]]
