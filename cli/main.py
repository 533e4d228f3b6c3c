"""The `kiln` command. Each subcommand imports what it needs only when it runs, so that help is instant."""

import argparse
import io
import json
import os
import sys
import tempfile
import traceback
from collections.abc import Sequence
from typing import NoReturn

from kiln.cli import (
    bench,
    buckets,
    calibrate,
    compare,
    deploy,
    doctor,
    export,
    promote,
    prune,
    recalibrate,
    recipe,
    run,
    scales,
    serve,
    status,
    up,
    verify,
)
from kiln.cli.interrupts import raise_on_signals
from kiln.core.errors import InputError, KilnError, for_terminal, is_interruption
from kiln.core.host.startup import spare_full_collections
from kiln.serving.environment import set_library_defaults

INTERRUPTED = 130
EPILOG = "Exit status: 0 done, 1 a stage failed, 2 bad input, 3 the gate did not pass."
# Kiln tells of errors and progress itself. Prefect's own lines, tracebacks included, still reach its UI.
QUIET_LIBRARIES = {
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TRANSFORMERS_VERBOSITY": "error",
    "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.print_usage(sys.stderr)
        raise InputError(message)


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="kiln",
        description="FP8 releases for Intel Gaudi: calibrate, quantize, serve with vLLM, benchmark, promote.",
        epilog=EPILOG,
    )
    parser.add_argument("--version", action="store_true", help="print Kiln's version")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    for command in (
        run,
        calibrate,
        scales,
        verify,
        serve,
        buckets,
        bench,
        promote,
        status,
        export,
        up,
        deploy,
        recalibrate,
        compare,
        prune,
        recipe,
        doctor,
    ):
        command.add_parser(subparsers)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a recipe or a path may hold any letter, whatever the locale
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    parser = build_parser()
    passed_on: list[str] = []
    if arguments[:1] in (["serve"], ["export"]) and "--" in arguments:
        split = arguments.index("--")
        arguments, passed_on = arguments[:split], arguments[split + 1 :]
    try:
        args = parser.parse_args(arguments)
    except InputError as error:
        sys.exit(_fail(f"Error: {error}", error.exit_status, argparse.Namespace(json="--json" in arguments)))
    args.passed_on = passed_on
    if args.version:
        from importlib.metadata import version

        print(f"kiln {version('gaudi-kiln')}")
        return 0
    if not args.command:
        parser.print_help(sys.stderr)
        return 2

    set_library_defaults()
    for name, value in QUIET_LIBRARIES.items() if args.command != "up" else ():  # its log is its runs' output
        os.environ.setdefault(name, value)
    spare_full_collections()
    if getattr(args, "vllm_python", None):
        os.environ["KILN_VLLM_PYTHON"] = args.vllm_python
    if getattr(args, "reference_url", None):
        os.environ["KILN_REFERENCE_URL"] = args.reference_url
    raise_on_signals()
    try:
        return int(args.handler(args))
    except KeyboardInterrupt:
        return _fail("Interrupted.", INTERRUPTED, args)
    except KilnError as error:
        return _fail(f"Error: {error}", error.exit_status, args, error.quote)
    except BrokenPipeError:  # as in `kiln recipe | head`
        return KilnError.exit_status
    except Exception as error:
        if is_interruption(error):
            return _fail("Interrupted.", INTERRUPTED, args)
        return _fail(f"Error: {_describe_unexpected(error)}", KilnError.exit_status, args)


def _describe_unexpected(error: Exception) -> str:
    from kiln.core.secrets import without_secrets

    if isinstance(error, OSError) and error.strerror:
        where = f"{error.filename}: " if error.filename else ""
        return f"{where}{error.strerror}. Put that right and run again; finished stages are kept."
    summary = without_secrets(f"{type(error).__name__}: {error}").strip().partition("\n")[0][:400]
    with tempfile.NamedTemporaryFile("w", prefix="kiln-error-", suffix=".log", delete=False) as file:
        # Where it happened, and not its message, which may quote private text.
        file.write(f"{type(error).__name__}\n{''.join(traceback.format_tb(error.__traceback__))}")
    return f"{summary}\nKiln did not expect this. The details are in {file.name}."


def _fail(message: str, status: int, args: argparse.Namespace, quote: str | None = None) -> int:
    print(for_terminal(message, quote), file=sys.stderr)
    if getattr(args, "json", False):
        print(json.dumps({"error": message.removeprefix("Error: "), "exit_status": status}))
    return status


if __name__ == "__main__":
    sys.exit(main())
