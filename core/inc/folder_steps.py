"""Postprocess, unify and expand on folders of files: the work behind `kiln scales`."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from kiln.core.errors import InputError
from kiln.core.inc.expand import expand
from kiln.core.inc.file_names import FileName, data_files, describe_ranks
from kiln.core.inc.idle import Measurements, ScaleFiles, fill_measurements, fill_scales
from kiln.core.inc.nodes import MATMULS, Nodes, idle_experts, leaf_name, local_experts
from kiln.core.inc.output_folder import output_folder
from kiln.core.inc.postprocess import cache_readers, postprocess, postprocess_scales
from kiln.core.inc.reading import NodeFile, read_measurements, read_module_list, read_scales
from kiln.core.inc.recordings import (
    find_data_folder,
    measured_worlds,
    missing_ranks,
    recorded_device,
    recording_warnings,
)
from kiln.core.inc.tree import stated_expert_layout
from kiln.core.inc.unify import expert_layout, merge_ranks, merge_scales, rank_groups
from kiln.core.numerics.devices import DEVICES


@dataclass
class StepReport:
    output: Path
    summary: str = ""
    files: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    missing_ranks: list[int] = field(default_factory=list)  # asked for, but their inputs are absent


def postprocess_folder(source: Path, output: Path, *, expect_latent_cache: bool = False) -> StepReport:
    """Postprocess every measurement and scale file."""
    source, report = _begin(source, output)
    names = data_files(source)
    measured = {name: read_measurements(source, name) for name in names if not name.method}
    scales = {name: read_scales(source, name) for name in names if name.method}
    caches = {pair for data in measured.values() for pair in cache_readers(data.nodes).items()}
    caches |= {pair for data in scales.values() for pair in cache_readers(data.nodes).items()}
    ranks = _write(
        report,
        {name: replace(data, nodes=postprocess(data.nodes)) for name, data in measured.items()},
        {name: read_module_list(source, name) for name in measured},
        {name: replace(data, nodes=postprocess_scales(data.nodes)) for name, data in scales.items()},
    )
    report.summary = f"Gave {len(caches)} attention products the range of the cache that they read"

    products = {module for nodes in ranks for module in nodes if leaf_name(module) in MATMULS}
    if unmatched := sorted(products - {product for product, _cache in caches}):
        report.warnings.append(
            f"{len(unmatched)} attention products, such as {unmatched[0]}, have no cache node and are unchanged."
        )
    if expect_latent_cache and not any(leaf_name(cache) == "latent_cache_k" for _product, cache in caches):
        report.warnings.append("-d was given, but these files have no latent cache. The flag changed nothing.")
    for prefix, size in sorted({(name.prefix, name.world_size) for name in names}):
        present = {
            name.rank: name for name in names if name == replace(name, prefix=prefix, world_size=size, method="")
        }
        if missing := missing_ranks(present, size):
            report.warnings.append(
                f"{source} lacks the measurements of {describe_ranks(missing)} of {size}. Serving needs every rank's."
            )
    report.warnings += recording_warnings(ranks, recorded_device(source))
    return report


def unify_folder(
    source: Path, output: Path, world_size: int, *, expert_parallel: bool | None, with_scales: bool = True
) -> StepReport:
    """Writes each rank of the smaller world whose inputs are all there, and reports the others as missing.

    `expert_parallel` is None if the user did not say.
    """
    source, report = _begin(source, output)
    worlds = measured_worlds(source)
    measured_size = _size_to_unify(source, worlds, world_size)
    names = worlds[measured_size]
    groups = dict(enumerate(rank_groups(measured_size, world_size)))
    report.missing_ranks = [rank for rank, group in groups.items() if not names.keys() >= set(group)]
    if report.missing_ranks:
        lack = (
            f"{source} lacks the measurements of {describe_ranks(missing_ranks(names, measured_size))} of "
            f"{measured_size}, so {describe_ranks(report.missing_ranks)} of {world_size} cannot be written. "
            "Copy the files of every rank into this folder."
        )
        if len(report.missing_ranks) == world_size:
            raise InputError(lack)
        report.warnings.append(lack)
    measured = {rank: read_measurements(source, name) for rank, name in names.items()}
    ranks = [data.nodes for data in measured.values()]
    report.warnings += _check_expert_layout(source, ranks, measured_size, expert_parallel)

    unified: Measurements = {}
    scales: ScaleFiles = {}
    modules, scale_names = {}, {name for name in data_files(source) if name.method and with_scales}
    for rank, group in groups.items():
        if rank in report.missing_ranks:
            continue
        members = [names[member] for member in group]
        target = FileName(members[0].prefix, world_size, rank)
        try:
            nodes = merge_ranks([measured[member].nodes for member in group], expert_parallel=bool(expert_parallel))
        except InputError as error:
            raise InputError(f"{source}: {error}") from None
        unified[target] = NodeFile(nodes, _local_rank(target), measured[group[0]].samples)
        modules[target] = [module for name in members for module in read_module_list(source, name)]
        for warning in _unify_scales(source, members, scale_names, scales, target, bool(expert_parallel)):
            if warning not in report.warnings:
                report.warnings.append(warning)
    ranks = _write(report, unified, modules, scales)
    report.summary = f"Unified {measured_size} ranks into {world_size}"
    if report.missing_ranks:
        report.summary += f", but for {describe_ranks(report.missing_ranks)}"
    report.warnings += recording_warnings(ranks, recorded_device(source))
    return report


def expand_folder(source: Path, output: Path, world_size: int) -> StepReport:
    """Expand one rank's measurements. INC derives each rank's scales when it starts."""
    source, report = _begin(source, output)
    worlds = measured_worlds(source)
    if 1 not in worlds:
        raise InputError(
            f"{source} holds measurements for {_sizes(worlds)} ranks, and expanding starts from those for 1. "
            "Run `kiln scales unify -r 1` first, with -u if they are expert-parallel."
        )
    name = worlds[1][0]
    measured, modules = read_measurements(source, name), read_module_list(source, name)
    expanded = {
        FileName(name.prefix, world_size, rank): NodeFile(nodes, rank, measured.samples)
        for rank, nodes in enumerate(expand(measured.nodes, world_size))
    }
    ranks = _write(report, expanded, dict.fromkeys(expanded, modules), {})
    report.summary = f"Expanded 1 rank to {world_size}"
    if local_experts(measured.nodes) and world_size > 1:
        report.summary += ", for serving with --enable-expert-parallel"
    report.warnings += recording_warnings(ranks, recorded_device(source))
    return report


def _begin(source: Path, output: Path) -> tuple[Path, StepReport]:
    data_folder = find_data_folder(source)
    # In place, a calibration tree's new files belong beside the old ones, where its configs point.
    return data_folder, StepReport(data_folder if output.resolve() == source.resolve() else output)


def _write(
    report: StepReport, measured: Measurements, modules: dict[FileName, list[str]], scales: ScaleFiles
) -> list[Nodes]:
    """Write the files with idle experts filled in, and return each rank's nodes as they were written."""
    filled = fill_measurements(measured)
    idle = (idle_experts(measured[name].nodes) - idle_experts(data.nodes) for name, data in filled.items())
    if count := sum(map(len, idle)):
        report.warnings.append(f"{count} expert entries saw no token, and take the widest range in their layer.")
    with output_folder(report.output, report.warnings) as folder:
        for name, data in filled.items():
            folder.add_measurements(name, data, modules[name])
        for name, scale_file in fill_scales(scales, measured).items():
            folder.add_scales(name, scale_file)
    report.files = folder.written
    return [data.nodes for data in filled.values()]


def _size_to_unify(source: Path, worlds: dict[int, dict[int, FileName]], world_size: int) -> int:
    """The largest measured multiple of `world_size`, and a complete one if any is: runs leave smaller ones."""
    multiples = [size for size in worlds if 0 < world_size < size and size % world_size == 0]
    if not multiples:
        raise InputError(
            f"{source} holds measurements for a world of {_sizes(worlds)}, which cannot be unified into {world_size}. "
            "Give -r a smaller number that divides it; for more ranks, use `kiln scales expand`."
        )
    return max(multiples, key=lambda size: (len(worlds[size]) == size, size))


def _check_expert_layout(source: Path, ranks: list[Nodes], world_size: int, expert_parallel: bool | None) -> list[str]:
    experts = max(local_experts(ranks[0]).values(), default=0)
    if not experts:
        return ["-u was given, but these files have no experts. The flag changed nothing."] if expert_parallel else []
    layout, device = expert_layout(ranks), recorded_device(source)
    if device and not layout:
        layout = stated_expert_layout(source, DEVICES[device], world_size)
    if layout:
        found_parallel, evidence = layout
        if found_parallel and not expert_parallel:
            raise InputError(
                f"The ranks in {source} hold different experts: {evidence}. Add -u, or most would be lost."
            )
        if expert_parallel and not found_parallel:
            raise InputError(f"The ranks in {source} hold the same experts: {evidence}. Drop -u, which repeats them.")
        return []
    if expert_parallel is None:
        raise InputError(
            f"The files in {source} do not tell whether the ranks hold different experts, and a wrong guess loses or "
            f"repeats most of them. If the model has {experts} experts in a layer, add --same-experts; if it has "
            f"{experts * world_size}, add -u."
        )
    return []


def _unify_scales(
    source: Path,
    members: list[FileName],
    scale_names: set[FileName],
    unified: ScaleFiles,
    target: FileName,
    expert_parallel: bool,
) -> list[str]:
    """Merge one group's scale files into `unified`, method by method. Returns warnings for those that cannot be."""
    warnings = []
    for method in sorted({name.method for name in scale_names if replace(name, method="") in members}):
        names = [replace(member, method=method) for member in members]
        if not scale_names.issuperset(names):
            reason = "some ranks lack theirs"
        elif merged := merge_scales(
            [read_scales(source, name).nodes for name in names], expert_parallel=expert_parallel
        ):
            unified[replace(target, method=method)] = NodeFile(merged, _local_rank(target))
            continue
        else:
            reason = "per-channel scales depend on how the weights are split"
        warnings.append(f"Skipped {method} scale files: {reason}. INC derives the scales when it starts.")
    return warnings


def _local_rank(name: FileName) -> int:
    return name.rank if name.world_size > 1 else -1  # as Intel's script writes it


def _sizes(worlds: dict[int, dict[int, FileName]]) -> str:
    return " and ".join(map(str, worlds))
