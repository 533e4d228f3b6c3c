"""Turn the arguments of `kiln serve` into what is served: which files, by which route, and within which limits."""

import shlex
from argparse import Namespace
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from kiln.cli.serve_standing import Standing, find_standing, for_the_original
from kiln.core.bundle.deepseek_v4.relocation import as_if_written_here
from kiln.core.bundle.manifest import MANIFEST, Manifest, is_bundle, read_manifest
from kiln.core.bundle.origins import find_origin
from kiln.core.checkpoint.digests import hash_files
from kiln.core.checkpoint.source import locate_model
from kiln.core.choices import Backend, Target
from kiln.core.disk.home import Home
from kiln.core.disk.in_use import held_in_use
from kiln.core.errors import InputError
from kiln.core.inc.tree import quant_config_path
from kiln.core.models.families import OWN_FORMAT_FAMILIES
from kiln.core.models.opening import model_type_in
from kiln.core.numerics.devices import DEVICES
from kiln.serving.backends import BACKENDS
from kiln.serving.deployments import Deployment, describe_model, resized
from kiln.serving.flags import LENGTH_FLAG, flag_name, flag_value
from kiln.serving.gaudi import fork
from kiln.serving.gaudi.buckets.bucket_file import clean_copy
from kiln.serving.gaudi.inc_route import through_inc
from kiln.serving.launch import with_sound_cache

# Without one of these, a bundle is not the model that was judged with it.
_DECIDING_FLAGS = (
    *("--dtype", "--kv-cache-dtype", "--kv-cache-dtype-skip-layers", "--quantization", "-q"),
    *("--hf-overrides", "--disable-sliding-window", "--model-impl"),
)
_EXPERT_FLAGS = {"--enable-expert-parallel": True, "-ep": True, "--no-enable-expert-parallel": False}


@dataclass(frozen=True)
class Choice:
    deployment: Deployment
    target: Target | None  # the generation that the cards must have, if it matters
    standing: Standing


def choose(args: Namespace, backend: Backend, home: Home, held: ExitStack) -> Choice:
    """Every folder that is read stays safe from pruning until `held` closes."""
    uses_inc = args.route == "inc" or bool(args.quant_config)
    _check_flags(args, backend, uses_inc)
    name, folder, tags = _locate(args.model, home, uses_inc)
    held.enter_context(held_in_use(folder))
    manifest = read_manifest(folder) if is_bundle(folder) else None
    standing = find_standing(folder, manifest, tags, allow_failed=args.allow_failed) if manifest else Standing()
    notes, tp = _differences(manifest, args, backend), args.tp
    if not (args.dry_run or args.model.startswith("models:") or (manifest and uses_inc)):
        source = locate_model(args.model)
        folder = source.download(list(manifest.files)) if manifest else source.fetch()

    family = model_type_in(folder)
    if uses_fork := BACKENDS[backend].gaudi_plugin and family in fork.LAYOUTS:
        notes.append(fork.NOTES[family])
    if uses_fork and family == "deepseek_v4":
        tp = tp or fork.LAYOUTS[family][0][0]
        if manifest:
            folder, standing = _original(args, folder, manifest, home), for_the_original(standing, "by the fork")
    deployment = describe_model(folder, name, None, args.passed_on, check_files=not (args.dry_run or uses_inc))
    deployment = resized(deployment, tp, args.pp, args.dp, args.expert_parallel)
    target = "gaudi2" if uses_fork else deployment.target if deployment.prepared else None
    if uses_inc:
        deployment = _by_inc(deployment, args, home)
        standing = for_the_original(standing, "quantized by INC") if manifest else standing
    elif uses_fork and deployment.prepared:
        deployment = replace(deployment, folder=as_if_written_here(folder, home.cache / "moved"))
    deployment = _with_cache(_with_limits(deployment, args, home.cache, notes), args, backend)

    beside = (deployment.inc and deployment.inc.quant_config, deployment.buckets)
    for read in (deployment.folder, *(file.parent for file in beside if file)):
        held.enter_context(held_in_use(read))
    return Choice(deployment, target, replace(standing, notes=(*standing.notes, *notes)))


def _check_flags(args: Namespace, backend: Backend, uses_inc: bool) -> None:
    if not BACKENDS[backend].gaudi_plugin and (uses_inc or args.buckets):
        raise InputError("INC and buckets need the backend hpu. Leave them out, or add --backend hpu --dry-run.")
    if flag_value(args.passed_on, "--port") is not None:
        raise InputError("Kiln must know the server's port. Give --port before the --.")
    if args.max_model_len and flag_value(args.passed_on, LENGTH_FLAG) is not None:
        raise InputError(f"{LENGTH_FLAG} is given both before and after the --. Keep one.")


def _locate(model: str, home: Home, uses_inc: bool) -> tuple[str, Path, Mapping[str, str]]:
    """The name that clients will use, the folder, and a version's tags. From the hub, no weights come yet."""
    if not model.startswith("models:"):
        return model, locate_model(model).download(["config.json", MANIFEST, *["inc/*"] * uses_inc]), {}

    from kiln.tasks.registry.stored_bundle import fetch_version
    from kiln.tasks.registry.versions import resolve_version
    from kiln.tasks.runtime.tracking import mlflow_client
    from kiln.tasks.servers.addresses import bypass_proxy_for_loopback

    bypass_proxy_for_loopback()
    version = resolve_version(mlflow_client(home), model)
    if not (folder := fetch_version(home, version)).is_dir():
        raise InputError(f"The files of {model} are missing from {folder}. Release it again, or serve another version.")
    return version.name, folder, version.tags


def _differences(manifest: Manifest | None, args: Namespace, backend: Backend) -> list[str]:
    """They are never applied unasked: a bundle may come from anywhere, and vLLM's flags can run code."""
    judged, notes = manifest and manifest.verification, []
    flags = judged.extra_flags if judged else ()
    left_out = {flag_name(word) for word in flags if word.startswith("-")} - set(map(flag_name, args.passed_on))
    if deciding := sorted(left_out.intersection(_DECIDING_FLAGS)):
        raise InputError(
            f"{args.model} was judged with {deciding[0]}, which changes its answers. "
            f"If you trust these flags, add them: -- {shlex.join(flags)}"
        )
    if left_out:
        notes.append(f"The gate served it with -- {shlex.join(flags)}")
    if judged and judged.buckets and BACKENDS[backend].gaudi_plugin and not args.buckets:
        notes.append(f"The gate served it with the buckets {judged.buckets!r}. See --buckets.")
    return notes


def _by_inc(deployment: Deployment, args: Namespace, home: Home) -> Deployment:
    folder, config = deployment.folder, args.quant_config
    if deployment.prepared:
        manifest = read_manifest(folder)
        if not (config or any(name.startswith("inc/") for name in manifest.files)):
            raise InputError(f"{args.model} was made without calibration, so it has no route inc. Leave that out.")
        preset = manifest.recipe.get("quantization", {}).get("preset")
        if preset != "intel" and not args.allow_untuned:
            raise InputError(
                f"{args.model} has the preset {preset}, whose tuning the route inc would drop: INC rounds the "
                "original to nearest. Serve the bundle's own weights, or insist with --allow-untuned."
            )
        config = config or quant_config_path(folder / "inc", DEVICES[manifest.target])
        folder = _original(args, folder, manifest, home)
    elif not config:
        raise InputError(f"{args.model} is not a bundle, so the route inc needs --quant-config FILE.")
    wishes = [args.expert_parallel, *(_EXPERT_FLAGS[n] for n in map(flag_name, args.passed_on) if n in _EXPERT_FLAGS)]
    return through_inc(deployment, folder, config, home.cache, wishes[-1])


def _original(args: Namespace, bundle: Path, manifest: Manifest, home: Home) -> Path:
    recorded, cure = manifest.source, "Name its original with --original."
    if args.original:
        source = locate_model(args.original)
    elif (known := find_origin(home, manifest).model) and (recorded.revision or Path(known).is_dir()):
        source = locate_model(known, recorded.revision)
    else:
        raise InputError(f"The checkpoint that {args.model} was made from is not known here, or has moved. {cure}")
    if args.dry_run:
        return source.config_path().parent
    folder = source.fetch()
    found = hash_files(folder, [name for name in recorded.loaded if (folder / name).is_file()], home.cache / "digests")
    if other := recorded.first_difference(found[0]):
        raise InputError(f"{bundle} was not made from {folder}: {other} differs. {cure}")
    return folder


def _with_limits(deployment: Deployment, args: Namespace, cache: Path, notes: list[str]) -> Deployment:
    """The user's limit, or else the lower of the bundle's and the bucket file's."""
    own, passed_on = deployment.max_model_len, flag_value(args.passed_on, LENGTH_FLAG)
    wished = args.max_model_len or (int(passed_on) if passed_on and passed_on.isdecimal() else None)
    if own and wished and wished > own:
        notes.append(f"The bundle's own limit is {own:,} tokens. Nothing beyond that was judged.")
    buckets, limits = clean_copy(args.buckets, cache) if args.buckets else (None, None)
    if limits:
        if own and limits.max_model_len > own and not (wished or passed_on):
            notes.append(
                f"The buckets reach {limits.max_model_len:,} tokens, but the bundle's own limit of {own:,} stays. "
                f"{LENGTH_FLAG} raises it."
            )
        own = min(own or limits.max_model_len, limits.max_model_len)
        deployment = replace(deployment, max_num_seqs=limits.max_num_seqs)
    limit = None if passed_on else wished or own
    return replace(deployment, max_model_len=limit, buckets=buckets, bucket_limits=limits)


def _with_cache(deployment: Deployment, args: Namespace, backend: Backend) -> Deployment:
    if args.kv_cache and model_type_in(deployment.folder) in OWN_FORMAT_FAMILIES:
        raise InputError(f"{args.model} defines its own caches. Leave out --kv-cache.")
    if args.kv_cache not in (None, deployment.kv_cache):
        if deployment.inc:
            raise InputError("On the route inc, the QUANT_CONFIG's lists choose the KV cache. Leave out --kv-cache.")
        if args.kv_cache == "fp8":
            raise InputError(f"{args.model} has no scales for an FP8 KV cache. Leave out --kv-cache.")
        deployment = replace(deployment, kv_cache="bf16")
    judged = read_manifest(deployment.folder).verification if deployment.prepared else None
    if judged and judged.kv_cache == "bf16" and not args.kv_cache:  # its FP8 cache, if it has one, was never judged
        deployment = replace(deployment, kv_cache="bf16")
    return with_sound_cache(deployment, backend, insists=bool(args.kv_cache))
