"""The usual bundle kind: rounded weights, as a checkpoint that stock vLLM loads, with INC's files beside it."""

from pathlib import Path

from kiln.core.bundle.compressed.estimate import estimate_release
from kiln.core.bundle.compressed.group_sizes import check_group_sizes
from kiln.core.bundle.compressed.inc_files import write_inc_files
from kiln.core.bundle.compressed.loader_guards import stock_vllm_obstacles
from kiln.core.bundle.compressed.rank_files import write_rank_files
from kiln.core.bundle.compressed.verify import find_tensor_problems
from kiln.core.bundle.compressed.weights import write_checkpoint
from kiln.core.bundle.estimate import Demand, Estimate
from kiln.core.bundle.kind import BundleKind, Contents
from kiln.core.bundle.manifest import NO_DATA, Manifest
from kiln.core.bundle.model_card import public_name, shown, write_card
from kiln.core.bundle.shares import count_shares
from kiln.core.checkpoint.files import read_json_object
from kiln.core.choices import Target
from kiln.core.disk.ledger import Ledger
from kiln.core.errors import InputError
from kiln.core.inc.selection import resolve_scheme
from kiln.core.inc.tree import dump_stats_path, quant_config_path
from kiln.core.models.architecture import Architecture
from kiln.core.models.families import check_has_nodes
from kiln.core.models.layers import Experts, Linear
from kiln.core.models.rank_shares import Layout
from kiln.core.numerics.devices import DEVICES
from kiln.core.progress import Progress
from kiln.core.quantization.scheme import Scheme
from kiln.core.recipe import Quantization, Recipe, Serving

NOT_IN_TRANSFORMERS = (
    "Serve it with vLLM. transformers would pass over these quantized experts, and give them random weights."
)
MIXED_EXPERTS = "Serve it with vLLM. transformers cannot load the experts of a model in several formats."
NO_INC_FILES = "No `inc/` files are written for this family: the names of its nodes on a Gaudi have not been checked."


class CompressedTensors(BundleKind):
    name, loader, has_own_scales = "compressed-tensors", "stock", True

    def takes(self, architecture: Architecture, config: Quantization) -> bool:
        return True

    def scheme(self, config: Quantization, target: Target, architecture: Architecture) -> Scheme:
        return resolve_scheme(config, target, architecture)

    def check_loads(self, scheme: Scheme, architecture: Architecture, serving: Serving) -> None:
        linears, experts = self._fp8_modules(scheme, architecture)
        if not (linears or experts):
            raise InputError("The allow and block lists leave no weight that a bundle can hold quantized. Widen them.")
        if serving.rank_files:
            check_has_nodes(architecture.model_type, "Rank files", "Remove --rank-files.")
        check_group_sizes(scheme, architecture, serving.tp, serving.expert_parallel)
        if (
            any(scheme.format_of(one.name).rounds_inputs for one in experts)
            and scheme.method.per_row != scheme.method.dynamic
        ):
            raise InputError(
                f"Stock vLLM cannot load experts quantized by {scheme.scale_method}: it takes per-tensor weights with "
                "static activations, or per-row weights with dynamic ones. Use maxabs_hw or maxabs_pcs_pow2."
            )

    def needs_ranges(self, scheme: Scheme) -> bool:
        return True

    def estimate(
        self, recipe: Recipe, architecture: Architecture, scheme: Scheme, demand: Demand, fp8_source: bool
    ) -> Estimate:
        modules = self._fp8_modules(scheme, architecture)
        return estimate_release(recipe, architecture, scheme, modules, demand, fp8_source=fp8_source)

    def write(
        self, folder: Path, place: Path | None, contents: Contents, manifest: Manifest, progress: Progress
    ) -> Manifest:
        architecture, scheme, launch = contents.checkpoint.architecture, contents.scheme, manifest.launch
        ledger = Ledger(folder, manifest.build_key)
        self._write_weights(contents, ledger, progress)
        if launch.rank_files:
            write_rank_files(architecture, Layout(launch.tp, launch.pp, launch.expert_parallel), ledger, progress)
        provenance = {
            "model": public_name(manifest),
            "revision": manifest.source.revision,
            "expert_parallel": launch.expert_parallel,
            **manifest.data.model_dump(),
        }
        if contents.ranks and architecture.family.has_nodes and scheme.is_fp8:
            write_inc_files(
                folder / "inc",
                place / "inc" if place else None,
                architecture,
                scheme,
                [list(contents.ranks)],
                launch.expert_parallel,
                manifest.data.samples,
                provenance,
            )
        obstacles = stock_vllm_obstacles(scheme, architecture)
        loaded_by = ("vllm-gaudi", "kiln") if obstacles else manifest.loaded_by
        remarks = obstacles if architecture.family.has_nodes else [*obstacles, NO_INC_FILES]
        if scheme.experts(architecture) and not architecture.family.loads_unstacked:
            remarks = [*remarks, NOT_IN_TRANSFORMERS]
        elif scheme.experts(architecture) and len(scheme.formats) > 1:
            remarks = [*remarks, MIXED_EXPERTS]
        self._write_card(folder, manifest, scheme, remarks)
        files = ledger.digests()
        ledger.close()
        return manifest.model_copy(update={"files": files, "loaded_by": loaded_by})

    def lies_at(self, folder: Path, place: Path | None, manifest: Manifest) -> bool:
        device = DEVICES[manifest.target]
        if not (config := quant_config_path(folder / "inc", device)).is_file():
            return True
        return bool(read_json_object(config)["dump_stats_path"] == dump_stats_path((place or Path()) / "inc", device))

    def find_problems(self, folder: Path, manifest: Manifest, progress: Progress) -> list[str]:
        return find_tensor_problems(folder, manifest, progress)

    def _fp8_modules(self, scheme: Scheme, architecture: Architecture) -> tuple[list[Linear], list[Experts]]:
        return scheme.linears(architecture), scheme.experts(architecture)

    def _write_weights(self, contents: Contents, ledger: Ledger, progress: Progress) -> None:
        arguments = contents.checkpoint, contents.scheme, contents.scales, contents.overrides
        write_checkpoint(*arguments, ledger, progress, contents.ready_files)

    def _describe_scales(self, scheme: Scheme) -> str:
        return f"`{scheme.scale_method}`"

    def _write_card(self, bundle: Path, manifest: Manifest, scheme: Scheme, remarks: list[str]) -> None:
        data = manifest.data
        measured = f"{data.samples} samples, on {shown(data.measured_on)}" if data.samples else "recordings from cards"
        shares = count_shares(bundle).described
        scales = f"{self._describe_scales(scheme)}; no value exceeds {scheme.device.fp8_max:g}"
        facts = {
            "Preset": shown(manifest.recipe["quantization"]["preset"]),
            **{f"In {label}": share for label, share in shares.items()},
            **({"Scales": scales} if scheme.needs_method else {}),
            "KV cache": scheme.kv_cache,
            "Measured from": "nothing: all activation scales are dynamic" if data == NO_DATA else measured,
        }
        advice = [
            "Check it with `kiln verify FOLDER`. Serve it with `kiln serve FOLDER`; `--dry-run` prints the command."
        ]
        if scheme.target == "gaudi2" and scheme.needs_method:
            advice.append(
                "On Gaudi 2, vLLM needs `VLLM_SCALE_ADJUSTMENT=false` for these weights; `kiln serve` sets it."
            )
        tags = ", ".join(sorted({scheme.weight_format, *scheme.exceptions.values()}))
        header = f"library_name: transformers\ntags: [{tags}, compressed-tensors, gaudi]"
        write_card(bundle, manifest, header, " and ".join(shares), facts, "\n\n".join(advice + remarks))
