"""`kiln run`: the flow `release`."""

import argparse

from kiln.cli.arguments import Subparsers, add_command, add_override, add_vllm_python, names, overrides, path
from kiln.core import choices

GATE_NOT_PASSED = 3


def add_parser(subparsers: Subparsers) -> None:
    parser = add_command(subparsers, "run", "take a checkpoint to a benchmarked, registered FP8 release")
    parser.epilog = (
        "With no model, recipe, name or data, the demo runs: SmolLM2-135M-Instruct. `kiln recipe` prints every setting."
    )
    add_recipe_arguments(parser)
    add_vllm_python(parser)
    parser.set_defaults(handler=_run)


def add_recipe_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", nargs="?", type=path, help="a YAML recipe, or a QUANT_CONFIG; flags override it")
    for flag, key, kind, summary in (
        ("--model", "model", "MODEL", "a Hugging Face model id, or a checkpoint folder"),
        ("--revision", "revision", "REV", "the hub model's branch, tag or commit"),
        ("--name", "name", "NAME", "the name in the model registry"),
        ("--data", "data.source", "DATA", "calibration text: a file, a folder or a dataset id"),
        ("--measurements", "measure.recordings", "DIR", "measurements from cards, used in place of measuring"),
        ("--target", "target", choices.Target, "default: the card that is found, otherwise gaudi2"),
        ("--preset", "quantization.preset", choices.Preset, "how weights are rounded; default: tuned"),
        ("--effort", "quantization.effort", choices.Effort, "how long tuning may take"),
        ("--sensitivity", "quantization.sensitivity", bool, "rank layers by the damage that FP8 does"),
        ("--keep-share", "quantization.keep_share", "SHARE", "keep the worst weights in BF16, up to this share"),
        ("--max-kl", "quantization.max_kl", "KL", "keep the worst in BF16 until the estimated KL is this low"),
        ("--scale-method", "quantization.scale_method", choices.ScaleMethodName, "one of INC's; default: maxabs_hw"),
        ("--kv-cache", "quantization.kv_cache", choices.KvCache, "the KV cache's type"),
        ("--samples", "data.samples", "N", "how many calibration samples"),
        ("--max-tokens", "data.max_tokens", "N", "the length at which a calibration sample is cut"),
        ("--batch-size", "measure.batch_size", "N", "the most samples in one forward pass"),
        ("--device", "measure.device", choices.DeviceChoice, "where to measure"),
        ("--tp", "serving.tp", "N", "tensor parallel size"),
        ("--pp", "serving.pp", "N", "pipeline parallel size"),
        ("--dp", "serving.dp", "N", "data parallel size"),
        ("--workers", "workers", "N", "split measuring and preparing over this many Ray workers"),
        ("--rank-files", "serving.rank_files", bool, "also write each worker's share of the weights"),
        ("--expert-parallel", "serving.expert_parallel", bool, "give each rank whole experts"),
        ("--backend", "serving.backend", choices.BackendChoice, "where to serve"),
        ("--port", "serving.port", "N", "the candidate's port while it is benchmarked; default: any free one"),
        ("--max-model-len", "serving.max_model_len", "N", "the served limit, up to which quality is judged"),
        ("--buckets", "serving.buckets", "FILE", "on Gaudi: a bucket file, or `derive`"),
        ("--require-backend", "gate.require_backend", choices.Backend, "promote only what passed there"),
        ("--output", "output", "DIR", "the bundle's folder; default: under KILN_HOME"),
        ("--until", "until", choices.Until, "stop after this stage"),
    ):
        add_override(parser, flag, key, kind, summary)
    add_benchmark_arguments(parser)


def add_benchmark_arguments(parser: argparse.ArgumentParser) -> None:
    add_override(parser, "--eval-data", "benchmark.source", "DATA", "held-out text; default: a part of --data")
    add_override(parser, "--profile", "benchmark.profile", choices.Profile, "three speed workloads, or the mixed alone")
    add_override(
        parser, "--tasks", "benchmark.tasks", names, "lm-eval tasks; default: gsm8k", nargs="?", const=["gsm8k"]
    )
    add_override(parser, "--task-data", "benchmark.task_data", "FILE", "the task's problems, in place of the hub's")
    add_override(parser, "--task-examples", "benchmark.task_examples", "FILE", "its few-shot examples")
    add_override(parser, "--task-limit", "benchmark.task_limit", "N", "the most problems of each task")


def exit_status(verdict: str | None) -> int:
    return 0 if verdict in (None, "pass") else GATE_NOT_PASSED


def _run(args: argparse.Namespace) -> int:
    from kiln.cli.flow_runner import flow_session
    from kiln.core.planning.recipe_file import load_recipe

    recipe = load_recipe(args.recipe, overrides(args))
    with flow_session(recipe) as session:
        from kiln.flows.release import release

        outcome = session.run(release, recipe)

    from kiln.cli.summary import show_outcome

    show_outcome(outcome, session.home, as_json=args.json)
    return exit_status(outcome.verdict)
