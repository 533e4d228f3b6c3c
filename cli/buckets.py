"""`kiln buckets`: a bucket file for vllm-gaudi, from the lengths of the user's prompts."""

import argparse
import json
import shlex
from dataclasses import asdict
from pathlib import Path

from kiln.cli.arguments import Subparsers, add_command, path, positive


def add_parser(subparsers: Subparsers) -> None:
    parser = add_command(subparsers, "buckets", "derive the shapes that a Gaudi warms up from your data's lengths")
    parser.add_argument("model", help="a bundle, a checkpoint folder or a hub id, for its tokenizer")
    parser.add_argument("--data", required=True, help="prompts: a file, a folder or a dataset id")
    parser.add_argument("-o", "--output", type=path, default=Path("buckets.txt"), metavar="FILE")
    for flag, default, summary in (
        ("--samples", 1024, "how many rows to draw"),
        ("--output-tokens", 256, "the usual length of an answer"),
        ("--max-model-len", None, "the served limit (default: the longest prompt and an answer)"),
        ("--max-num-seqs", 64, "the most requests at once"),
        ("--max-num-batched-tokens", 2048, "longer prompts are read in chunks"),
    ):
        shown = f" (default: {default})" if default else ""
        parser.add_argument(flag, type=positive, default=default, metavar="N", help=summary + shown)
    parser.set_defaults(handler=_buckets)


def _buckets(args: argparse.Namespace) -> int:
    from kiln.cli.terminal import plain_log
    from kiln.serving.gaudi.buckets.derive import derive_bucket_file

    plain_log()
    sizes = args.samples, args.output_tokens, args.max_model_len, args.max_num_seqs, args.max_num_batched_tokens
    plan = derive_bucket_file(args.model, args.data, args.output, *sizes)
    lengths, limits = plan.lengths, plan.limits

    costs = {"derived": plan.derived, "default": plan.default}
    if args.json:
        facts = {"file": str(args.output), "prompts": len(lengths), "limits": asdict(limits)}
        print(json.dumps(facts | {name: asdict(cost) for name, cost in costs.items()}, indent=2))
        return 0
    print(f"{len(lengths):,} prompts of {min(lengths):,} to {max(lengths):,} tokens, limit {limits.max_model_len:,}")
    print(f"\n{'':<9}{'Graphs':>7}{'Prompt padding':>16}{'Decode padding':>16}{'Not covered':>13}")
    for name, cost in costs.items():
        print(f"{name:<9}{cost.graphs:>7}{cost.prompt_padding:>16.1%}{cost.decode_padding:>16.1%}{cost.uncovered:>13}")
    print(f"\nWrote {args.output}. Serve with --buckets {shlex.quote(str(args.output))}")
    return 0
