"""`kiln doctor`: what is installed, what this machine offers, and which kernels Kiln chose."""

import argparse
import json
from typing import Any

from kiln.cli.arguments import Subparsers, add_command, add_vllm_python
from kiln.core.errors import KilnError


def add_parser(subparsers: Subparsers) -> None:
    parser = add_command(subparsers, "doctor", "show versions, cards, CPU features and the kernels in use")
    add_vllm_python(parser)
    parser.set_defaults(handler=_doctor)


def _doctor(args: argparse.Namespace) -> int:
    from kiln.serving.doctor import examine_host

    report = examine_host()
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        for label, text in _rows(report):
            print(f"{label:<21}{text}")
    return KilnError.exit_status if report["problems"] else 0


def _rows(report: dict[str, Any]) -> list[tuple[str, str]]:
    cards, cpu, kernels = report["cards"], report["cpu"], report["kernels"]
    rows = [(name, version or "not installed") for name, version in report["versions"].items()]
    rows += [
        ("Gaudi cards", f"{cards['count']} x {cards['generation']}" if cards else "none found"),
        ("Backend", report["backend"] or "unknown"),
        *(
            (f"Backend {name}", "not available" if obstacle in report["problems"] else obstacle or "available")
            for name, obstacle in report["backends"].items()
        ),
        ("CPU", " ".join([cpu["architecture"], *cpu["features"]])),
        ("Cores", f"{cpu['allowed']} allowed, " + (f"a quota of {cpu['quota']:g}" if cpu["quota"] else "no quota")),
    ]
    rows += [(f"Modules {state}", ", ".join(map(str, ids))) for state, ids in (report["modules"] or {}).items() if ids]
    if kernels:
        standing = f"a fallback: {kernels['fallback']}" if kernels["fallback"] else "the fastest for this CPU"
        rows += [("Kernels", f"{kernels['variant']} ({standing})"), ("Threads", str(kernels["threads"]))]
    rows += [("Warning", warning) for warning in report["warnings"]]
    return rows + [("Problem", problem) for problem in report["problems"]]
