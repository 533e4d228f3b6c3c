"""Turn the options of `kiln serve` into what is served: which files, by which route, and within which limits."""

import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from kiln.core.bundle.deepseek_v4.view import view_of
from kiln.core.bundle.manifest import Manifest, is_bundle, read_manifest
from kiln.core.bundle.origins import find_origin
from kiln.core.checkpoint.adapter_config import with_base
from kiln.core.checkpoint.source import locate_model
from kiln.core.choices import Backend, Target
from kiln.core.disk.home import Home
from kiln.core.errors import InputError
from kiln.core.inc.tree import quant_config_path
from kiln.core.models.importing import import_model
from kiln.core.numerics.devices import DEVICES
from kiln.serving.backends import BACKENDS
from kiln.serving.deployment import Deployment, family_in
from kiln.serving.describe import describe_model, resized
from kiln.serving.flags import DECIDING_FLAGS, LENGTH_FLAG, flag_name, flag_number, flag_value
from kiln.serving.gaudi.buckets.bucket_file import clean_copy
from kiln.serving.gaudi.fork import check_servable, missing_part
from kiln.serving.gaudi.fork_launchers import LAUNCHERS
from kiln.serving.gaudi.inc_route import through_inc
from kiln.serving.launch import with_sound_cache
from kiln.serving.options import ServeOptions

_EXPERT_FLAGS = {"--enable-expert-parallel": True, "-ep": True, "--no-enable-expert-parallel": False}


@dataclass(frozen=True)
class Choice:
    deployment: Deployment
    target: Target | None  # the generation that the cards must have, if it matters
    notes: list[str]
    original_served: str | None  # how a bundle's original is served in its place, if it is


def choose(options: ServeOptions, backend: Backend, name: str, folder: Path, home: Home, *, dry_run: bool) -> Choice:
    """`folder` holds at least the model's config and manifest. Weights are fetched here, except in a dry run."""
    manifest = read_manifest(folder) if is_bundle(folder) else None
    notes, tp, original_served = _compare_with_gate(manifest, options, backend), options.tp, None
    if not (dry_run or options.is_registered or (manifest and options.uses_inc)):
        source = locate_model(options.model)
        folder = source.download(list(manifest.files)) if manifest else source.fetch()

    if launcher := LAUNCHERS.get(family_in(folder)) if BACKENDS[backend].gaudi_plugin else None:
        notes.append(launcher.note)
    if launcher and launcher.loads_original:
        tp = tp or launcher.layouts[0][0]
        if manifest:
            folder, original_served = _find_original(options, folder, manifest, home, dry_run), "by the fork"
    is_checked_here = not (dry_run or options.uses_inc or launcher)  # those two routes check what they load
    deployment = describe_model(folder, name, None, options.extra_flags, check_files=is_checked_here)
    deployment = resized(deployment, tp, options.pp, options.dp, options.expert_parallel)
    target = "gaudi2" if launcher else deployment.target if deployment.prepared else None
    if options.uses_inc:
        deployment = _by_inc(deployment, options, home, dry_run)
        original_served = "quantized by INC" if manifest else None
    deployment = _with_cache(_with_limits(deployment, options, home.cache, notes), options, backend)
    if launcher and BACKENDS[backend].on_cards:
        check_servable(deployment, launcher)
        deployment = _by_fork(deployment, home, notes, dry_run)
    return Choice(deployment, target, notes, original_served)


def _by_fork(deployment: Deployment, home: Home, notes: list[str], dry_run: bool) -> Deployment:
    """Refuse a host that cannot start the fork, and only then hash a bundle, which can take many minutes."""
    if missing := missing_part(deployment):
        if not dry_run:
            raise InputError(missing)
        notes.append(missing)
    if not deployment.prepared:
        return deployment
    return replace(deployment, folder=view_of(deployment.folder, home.cache, check_files=not dry_run))


def _compare_with_gate(manifest: Manifest | None, options: ServeOptions, backend: Backend) -> list[str]:
    """Notes on how the gate served it otherwise. Its flags are never applied unasked, since a flag can run code."""
    judged, notes = manifest and manifest.verification, []
    flags = judged.extra_flags if judged else ()
    left_out = {flag_name(word) for word in flags if word.startswith("-")} - set(map(flag_name, options.extra_flags))
    if deciding := sorted(left_out.intersection(DECIDING_FLAGS)):
        raise InputError(
            f"{options.model} was judged with {deciding[0]}, which changes its answers. "
            f"If you trust these flags, add them: -- {shlex.join(flags)}"
        )
    if judged and not BACKENDS[judged.backend].serves:
        notes.append(f"It was judged on the backend {judged.backend}, where no server loaded it.")
    if left_out:
        notes.append(f"The gate served it with -- {shlex.join(flags)}")
    if judged and judged.buckets and BACKENDS[backend].gaudi_plugin and not options.buckets:
        notes.append(f"The gate served it with the buckets {judged.buckets!r}. See --buckets.")
    return notes


def _by_inc(deployment: Deployment, options: ServeOptions, home: Home, dry_run: bool) -> Deployment:
    folder, config = deployment.folder, options.quant_config
    if deployment.prepared:
        manifest = read_manifest(folder)
        if not (config or any(name.startswith("inc/") for name in manifest.files)):
            raise InputError(
                f"{options.model} has no files for the route inc: it was made without calibration, or its family's "
                "nodes are not checked. Leave that route out."
            )
        preset = manifest.recipe.get("quantization", {}).get("preset")
        if manifest.is_tuned and not options.allow_untuned:
            raise InputError(
                f"{options.model} has the preset {preset}, whose tuning the route inc would drop: INC rounds the "
                "original to nearest. Serve the bundle's own weights, or insist with --allow-untuned."
            )
        config = config or quant_config_path(folder / "inc", DEVICES[manifest.target])
        folder = _find_original(options, folder, manifest, home, dry_run)
    elif not config:
        raise InputError(f"{options.model} is not a bundle, so the route inc needs --quant-config FILE.")
    flags = [_EXPERT_FLAGS[name] for name in map(flag_name, options.extra_flags) if name in _EXPERT_FLAGS]
    return through_inc(deployment, folder, config, home.cache, flags[-1] if flags else options.expert_parallel)


def _find_original(options: ServeOptions, bundle: Path, manifest: Manifest, home: Home, dry_run: bool) -> Path:
    recorded, advice = manifest.source, "Name its original with --original."
    origin = find_origin(home, manifest)
    if options.original:
        source = locate_model(options.original)
    elif origin.model and (recorded.revision or Path(origin.model).is_dir()):
        source = locate_model(origin.model, recorded.revision)
    else:
        raise InputError(f"The checkpoint that {options.model} was made from is not known here, or has moved. {advice}")
    if recorded.base:
        source = with_base(source, origin.base, recorded.base.revision, locate_model)
    if dry_run and not recorded.base:
        return source.config_path().parent
    model, _ = import_model(source, home.cache)
    if other := recorded.first_difference(model.digests):
        raise InputError(f"{bundle} was not made from {source.model}: {other} differs. {advice}")
    return model.checkpoint.folder


def _with_limits(deployment: Deployment, options: ServeOptions, cache: Path, notes: list[str]) -> Deployment:
    """The user's limit, or else the lower of the bundle's and the bucket file's."""
    own, passed_on = deployment.max_model_len, flag_value(options.extra_flags, LENGTH_FLAG)
    asked = options.max_model_len or flag_number(options.extra_flags, LENGTH_FLAG)
    if own and asked and asked > own:
        notes.append(f"The bundle's own limit is {own:,} tokens. Nothing beyond that was judged.")
    buckets, limits = clean_copy(options.buckets, cache) if options.buckets else (None, None)
    if limits:
        if own and limits.max_model_len > own and not (asked or passed_on):
            notes.append(
                f"The buckets reach {limits.max_model_len:,} tokens, but the bundle's own limit of {own:,} stays. "
                f"{LENGTH_FLAG} raises it."
            )
        own = min(own or limits.max_model_len, limits.max_model_len)
        deployment = replace(deployment, max_num_seqs=limits.max_num_seqs)
    limit = None if passed_on else asked or own
    return replace(deployment, max_model_len=limit, buckets=buckets)


def _with_cache(deployment: Deployment, options: ServeOptions, backend: Backend) -> Deployment:
    if options.kv_cache and deployment.loader == "fork":
        raise InputError(f"{options.model} defines its own caches. Leave out --kv-cache.")
    if options.kv_cache not in (None, deployment.kv_cache):
        if deployment.inc:
            raise InputError("On the route inc, the QUANT_CONFIG's lists choose the KV cache. Leave out --kv-cache.")
        if options.kv_cache == "fp8":
            raise InputError(f"{options.model} has no scales for an FP8 KV cache. Leave out --kv-cache.")
        deployment = replace(deployment, kv_cache="bf16")
    judged = read_manifest(deployment.folder).verification if deployment.prepared else None
    if judged and judged.kv_cache == "bf16" and not options.kv_cache:  # its FP8 cache, if it has one, was never judged
        deployment = replace(deployment, kv_cache="bf16")
    return with_sound_cache(deployment, backend, insists=bool(options.kv_cache))
