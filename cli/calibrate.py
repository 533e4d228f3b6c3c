"""`kiln calibrate`: the flow `calibrate`, with the flags of vllm-gaudi's calibrate_model.sh."""

import argparse

from kiln.cli.arguments import Subparsers, add_command, add_override, overrides, path, positive
from kiln.core import choices
from kiln.core.errors import InputError


def add_parser(subparsers: Subparsers) -> None:
    parser = add_command(subparsers, "calibrate", "write the files of calibrate_model.sh, with or without a Gaudi")
    add_override(parser, "-m --model", "model", "MODEL", "a Hugging Face model id, or a folder", required=True)
    add_override(parser, "-d --data", "data.source", "DATA", "a file, a folder or a dataset id", required=True)
    parser.add_argument("-o", "--output", type=path, required=True, metavar="DIR", help="files go to DIR/<model>/")
    add_override(parser, "-b --batch-size", "measure.batch_size", "N", "the most samples in one pass (default: 32)")
    add_override(parser, "-l --samples", "data.samples", "N", "how many samples (default: 512)")
    add_override(parser, "-t --tp", "serving.tp", "N", "how many cards will serve (default: 1)")
    parser.add_argument(
        "-r", "--rank", type=positive, metavar="N", help="also write files for N cards, a divisor of -t"
    )
    layout = "each card holds whole experts (default for DeepSeek)"
    add_override(parser, "-u --expert-parallel", "serving.expert_parallel", bool, layout)
    parser.add_argument("--no-expert-parallel", action="store_true", help="each card holds a slice of every expert")
    parser.add_argument("-e", "--enforce-eager", action="store_true", help="accepted; measuring is always eager")
    add_override(parser, "--target", "target", choices.Target, "default: the card that is found, otherwise gaudi2")
    add_override(parser, "--revision", "revision", "REV", "the hub model's branch, tag or commit")
    add_override(parser, "--max-tokens", "data.max_tokens", "N", "where a sample is cut (default: 1024)")
    add_override(parser, "--scale-method", "quantization.scale_method", choices.ScaleMethodName, "default: maxabs_hw")
    add_override(parser, "--device", "measure.device", choices.DeviceChoice, "where to measure")
    parser.add_argument("--recipe", type=path, metavar="FILE", help="a YAML recipe or a QUANT_CONFIG, for the rest")
    parser.set_defaults(handler=_calibrate)


def _calibrate(args: argparse.Namespace) -> int:
    from kiln.api import calibrate
    from kiln.cli.summary import show_outcome
    from kiln.cli.terminal import Terminal

    settings = overrides(args)
    if args.no_expert_parallel:
        if settings.get("serving.expert_parallel"):
            raise InputError("-u and --no-expert-parallel contradict each other. Keep one.")
        settings["serving.expert_parallel"] = False
    with Terminal():
        outcome = calibrate(output=args.output, unified_size=args.rank, recipe=args.recipe, **settings)
    show_outcome(outcome, as_json=args.json)
    return 0
