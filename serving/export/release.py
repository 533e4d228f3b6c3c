"""A version's launch, as it is on a host that is not this one."""

import re
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from kiln.core.bundle.manifest import Manifest
from kiln.core.choices import Backend, KvCache
from kiln.core.disk.files import fingerprint
from kiln.core.errors import InputError
from kiln.serving.deployment import Deployment
from kiln.serving.engine_python import another_host
from kiln.serving.flags import without_flags
from kiln.serving.launch import build_launch

BUCKETS_FILE, BUCKETS_VARIABLE = "buckets.txt", "VLLM_BUCKETING_FROM_FILE"
PORT = 8000
# As in Intel's examples. The first keeps Open MPI from a system call that containers forbid.
IN_A_CONTAINER = {"OMPI_MCA_btl_vader_single_copy_mechanism": "none", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
WARM_UP_S, HASHED_BYTES_PER_S = 5400, 100e6  # Intel's own compose file waits 83 minutes
# Intel's examples for one card and for eight. It publishes no minimum.
HUGE_PAGES_MIB, MEMORY_GIB, CPUS = (9800, 42_000), (400, 690), (40, 96)


@dataclass(frozen=True)
class Exported:
    name: str
    version: int
    manifest: Manifest
    backend: Backend
    plugin: str | None  # the version of vllm-gaudi that judged it
    cards: int
    flags: list[str]  # of `vllm serve`, without the model, the host and the port
    env: dict[str, str | None]  # None must be unset
    site: dict[str, str]  # files for the server's PYTHONPATH
    buckets: str | None
    weight_bytes: int
    kv_cache: KvCache

    @property
    def slug(self) -> str:
        """As Kubernetes and Compose want a name: small letters, digits and hyphens, with a letter first."""
        slug = re.sub(r"[^a-z0-9]+", "-", self.name.lower()).strip("-")
        slug = (slug if slug[:1].isalpha() else f"model-{slug}")[:48].rstrip("-")
        return slug if slug == self.name else f"{slug}-{fingerprint(self.name)[:6]}"  # two models must not share one

    @property
    def startup_seconds(self) -> int:
        """For checking and loading the weights, and for warming up."""
        return round(WARM_UP_S + 2 * self.weight_bytes / HASHED_BYTES_PER_S)

    def for_its_cards(self, ends: tuple[int, int], step: int = 1) -> int:
        """Between what one card and eight get."""
        return step * round((ends[0] + (ends[1] - ends[0]) * (min(self.cards, 8) - 1) / 7) / step)


def judging_plugin(manifest: Manifest) -> str | None:
    found = re.search(r"vllm-gaudi ([\w.+-]+)", manifest.verification.engine if manifest.verification else "")
    return found[1] if found else None


def export_launch(deployment: Deployment, version: int, manifest: Manifest, backend: Backend) -> Exported:
    """It comes from the code that `kiln serve` uses, for the plugin that judged it or else the oldest."""
    if deployment.loader != "stock":
        raise InputError(
            f"{deployment.name} is served by a fork whose launch depends on the host, so it cannot be exported. "
            "Run `kiln serve` in the fork's image."
        )
    with another_host(plugin := judging_plugin(manifest)):
        launch = build_launch(replace(deployment, version=version, rank_files=False), backend, PORT)
    flags = without_flags(launch.command[launch.command.index("--host") :], "--host", "--port")
    env = {name: value for name, value in launch.env.items() if name != BUCKETS_VARIABLE} | IN_A_CONTAINER
    weights = (name for name in manifest.files if PurePosixPath(name).match("*.safetensors") and "/" not in name)
    return Exported(
        deployment.name,
        version,
        manifest,
        backend,
        plugin,
        deployment.tp * deployment.pp * deployment.dp,
        flags,
        env | {BUCKETS_VARIABLE: None},
        dict(launch.site),
        Path(deployment.buckets).read_text(encoding="utf-8") if deployment.buckets else None,
        sum((deployment.folder / name).stat().st_size for name in weights),
        deployment.kv_cache,
    )
