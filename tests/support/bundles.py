"""Bundles made with the plain functions of `core`, for tests that need one without Prefect and MLflow."""

import os
import random
import signal
import tempfile
from dataclasses import replace
from pathlib import Path

from kiln.core.bundle.kind import Contents
from kiln.core.bundle.kinds import kind_for
from kiln.core.bundle.manifest import DataRecord, LaunchSettings, Manifest, SourceRecord
from kiln.core.bundle.writing import write_bundle
from kiln.core.calibration.measure import measure
from kiln.core.calibration.rounds import MeasureSettings
from kiln.core.checkpoint import shard_writer
from kiln.core.disk.files import folder_sha256
from kiln.core.inc.nodes import fill_idle_experts
from kiln.core.inc.rank_nodes import rank_nodes
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.quantization.ranges import measured_ranges
from kiln.core.quantization.scales import compute_scales
from kiln.core.recipe import Quantization

FOUR_BITS = {"preset": "w4a16", "group_size": 16}


def mixed(scheme):
    """The first layer stays in 4 bits, and the others are in FP8. One matrix stays in BF16."""
    modules = scheme.modules - {"model.layers.0.self_attn.o_proj"}
    return replace(scheme, modules=modules, exceptions={name: "fp8" for name in modules if ".layers.0." not in name})


def random_samples(lengths=(40, 17, 64, 33), seed=0):
    generator = random.Random(seed)
    return [[0, *(generator.randrange(2, 258) for _ in range(length - 1))] for length in lengths]


def measure_samples(checkpoint, samples=None, **settings):
    with tempfile.TemporaryDirectory() as journal:
        return measure(checkpoint, samples or random_samples(), MeasureSettings(**settings), Path(journal) / "journal")


def make_bundle(
    source,
    folder,
    target="gaudi2",
    tp=1,
    expert_parallel=False,
    samples=None,
    progress=None,
    pp=1,
    rank_files=False,
    address=...,
    hashes_source=False,
    edit=None,
    **keys,
):
    """`keys` are the recipe's `quantization` keys. Weights are rounded to nearest. `edit` changes the scheme."""
    checkpoint, config = Checkpoint(source), Quantization(**({"preset": "intel"} | keys))
    kind = kind_for(checkpoint.architecture, config)
    scheme = kind.scheme(config, target, checkpoint.architecture)
    scheme = edit(scheme) if edit else scheme
    statistics = measure_samples(checkpoint, samples)
    ranks = fill_idle_experts(rank_nodes(checkpoint.architecture, statistics, target, tp, expert_parallel))
    manifest = Manifest(
        kiln_version="0",
        build_key="key",
        source=SourceRecord(model=source.name, revision=None, files=folder_sha256(source) if hashes_source else {}),
        recipe={"quantization": config.model_dump(mode="json")},
        data=DataRecord(fingerprint="random", samples=statistics.samples, measured_on="cpu"),
        target=target,
        scale_method=scheme.scale_method,
        launch=LaunchSettings(
            kv_cache=scheme.kv_cache, tp=tp, pp=pp, expert_parallel=expert_parallel, rank_files=rank_files
        ),
    )
    scales = compute_scales(checkpoint, scheme, measured_ranges(checkpoint.architecture, statistics))
    write_bundle(
        folder,
        kind,
        Contents(checkpoint, scheme, scales, ranks),
        manifest,
        progress or (lambda *_: None),
        address=address,
    )
    return folder


def make_until_killed(source, folder, shard_bytes, tensors):
    """For a child process, which kills itself once it has made this many tensors."""
    shard_writer.SHARD_BYTES = shard_bytes
    make_bundle(source, folder, progress=lambda done, *_: done > tensors and os.kill(os.getpid(), signal.SIGKILL))
