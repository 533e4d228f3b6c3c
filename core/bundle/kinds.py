"""The table of bundle kinds."""

from kiln.core.bundle.adopted import Adopted
from kiln.core.bundle.compressed.kept_blocks import KeptBlocks
from kiln.core.bundle.compressed.kind import CompressedTensors
from kiln.core.bundle.deepseek_v4.kind import RankFiles
from kiln.core.bundle.kind import BundleKind
from kiln.core.bundle.manifest import Manifest
from kiln.core.models.architecture import Architecture
from kiln.core.recipe import Quantization

# The most particular first: the last takes any model. Kinds that share a name are read alike.
KINDS: tuple[BundleKind, ...] = (RankFiles(), KeptBlocks(), Adopted(), CompressedTensors())


def kind_for(architecture: Architecture, config: Quantization) -> BundleKind:
    return next(kind for kind in KINDS if kind.takes(architecture, config))


def kind_of(manifest: Manifest) -> BundleKind:
    return {kind.name: kind for kind in KINDS}[manifest.kind]
