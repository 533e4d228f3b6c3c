"""A bundle's manifest: what it was made from, how to launch it, and the hash of every file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kiln.core.checkpoint.files import ADAPTER_CONFIG, TOKENIZER_FILES, is_weights, read_json_object
from kiln.core.choices import Backend, KvCache, ScaleMethodName, Target, Verdict
from kiln.core.disk.files import files_sha256, fingerprint, write_json
from kiln.core.disk.formats import check_format_version
from kiln.core.errors import InputError
from kiln.core.presets import PRESETS
from kiln.core.recipe import ParserName

MANIFEST = "manifest.json"
CARD = "README.md"  # the user's to edit or delete. Its hash only tells whether it was edited
FORMAT_VERSION = 2
PROBLEMS_SHOWN = 5
LOADED_SUFFIXES = (".safetensors", ".json", ".jinja", ".bin", ".py")
# The 1Cat fork leaves these when it has hashed the Engram tables.
FORK_NOTES = {f"prepared/engram.safetensors.host-identity.{suffix}" for suffix in ("json", "lock")}
_UNCHECKED = {"format_version", "files", "checksum"}

TextKind = Literal["packaged", "own", "traffic"]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class BaseRecord(Record):
    """The model that an adapter was merged into. Both are None unless it is on the hub."""

    model: str | None
    revision: str | None


class SourceRecord(Record):
    model: str | None  # a hub id. None for a folder, whose path only version 1 recorded
    revision: str | None
    files: dict[str, str]  # name -> sha256. Of an adapter, its base's too
    base: BaseRecord | None = None
    card: dict[str, str] = Field({}, exclude_if=lambda card: not card)  # its card's licence and base model

    @property
    def loaded(self) -> dict[str, str]:
        """The hashes of its weights and config."""
        return _loaded(self.files)

    @property
    def tokenizer(self) -> dict[str, str]:
        """The hashes of its vocabulary and chat templates."""
        return {
            name: digest for name, digest in self.files.items() if name in TOKENIZER_FILES or name.endswith(".jinja")
        }

    @property
    def key(self) -> str:
        """A hash that is the same for two checkpoints whose perplexities can be set side by side."""
        return fingerprint(self.loaded, self.tokenizer)

    def first_difference(self, files: dict[str, str]) -> str | None:
        """A weights or config file that is changed, missing or extra among a checkpoint's hashes."""
        return min((name for name, _ in self.loaded.items() ^ _loaded(files).items()), default=None)


def _loaded(files: dict[str, str]) -> dict[str, str]:
    return {
        name: digest for name, digest in files.items() if is_weights(name) or name in ("config.json", ADAPTER_CONFIG)
    }


class DataRecord(Record):
    fingerprint: str  # of the calibration tokens, or of the recordings
    samples: int | None  # None for recordings from cards
    measured_on: str


NO_DATA = DataRecord(fingerprint="", samples=0, measured_on="nothing")


class TextRecord(Record):
    """What a gate on another host must know of the calibration text, without any of that text."""

    kind: TextKind
    rows: tuple[str, ...]  # the start of each row's hash, so that none is taken as held out
    longest: int  # tokens in the longest row of the user's data
    searched: tuple[str, ...] = ()  # likewise the rows on which the preset auto chose


class LaunchSettings(Record):
    kv_cache: KvCache
    tp: int
    expert_parallel: bool
    pp: int = 1
    rank_files: bool = False  # `ranks/` holds each worker's share, for these very sizes
    dp: int = 1
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    tool_parser: ParserName | None = None
    reasoning_parser: ParserName | None = None
    beyond_range: bool = False  # its weights exceed the target's range, so the plugin must halve them as it loads


@dataclass(frozen=True)
class CheckRecord:
    """One check of the gate. The numbers are None where it has none, as for a comparison that could not be made."""

    name: str
    value: float | None
    low: float | None  # this and the next are the ends of its interval
    high: float | None
    limit: float | None
    outcome: Verdict
    bound: str | None = None  # `at most` or `at least`
    key: str | None = None  # of the recipe, which sets the limit


class Verification(Record):
    """The last verdict of the gate."""

    backend: Backend
    engine: str
    verdict: str
    extra_flags: tuple[str, ...] = ()  # as in the recipe that it was judged under, but for paths
    buckets: str | None = None
    max_model_len: int | None = None  # the context that was judged. Version 1 did not record it
    kv_cache: KvCache | None = None  # as it was served, which on an old plugin is not as it was made
    faithful: str | None = None  # the verdict on the bundle beside its own source, whatever the champion is
    by_generation: bool = False  # a reference scored its tokens, for lack of logprobs
    of_original: bool = False  # the fork served the published checkpoint, and the bundle's weights were not loaded
    checks: tuple[CheckRecord, ...] = ()


class Manifest(Record):
    format_version: int = FORMAT_VERSION
    kind: Literal["compressed-tensors", "rank-files", "adopted"] = "compressed-tensors"
    loaded_by: tuple[str, ...] = ("vllm", "vllm-gaudi")
    kiln_version: str
    build_key: str  # the hash of all that decides the files; a rerun with the same key reuses them
    source: SourceRecord
    recipe: dict[str, Any]
    data: DataRecord
    target: Target
    scale_method: ScaleMethodName | None  # None if it has no FP8, or another tool quantized it
    launch: LaunchSettings
    texts: TextRecord | None = None  # None if no text was used, and in version 1
    verification: Verification | None = None
    files: dict[str, str] = {}  # relative path -> sha256
    checksum: str = ""  # of the fields before `files`, which no other hash covers

    @property
    def judged(self) -> Verification:
        assert self.verification, "only for a bundle that has been through the gate"
        return self.verification

    @property
    def model_fingerprint(self) -> str:
        """A hash of what vLLM loads. It stays the same wherever the bundle is written."""
        return fingerprint({name: digest for name, digest in self.files.items() if _is_loaded(name)})

    @property
    def is_tuned(self) -> bool:
        preset = PRESETS.get(self.recipe.get("quantization", {}).get("preset"))
        return bool(preset and preset.tunes)

    def write(self, bundle: Path) -> None:
        current = self.model_copy(update={"format_version": FORMAT_VERSION})
        write_json(bundle / MANIFEST, current.model_dump(mode="json") | {"checksum": current.own_checksum()})

    def own_checksum(self) -> str:
        return fingerprint(self.model_dump(mode="json", exclude=_UNCHECKED, exclude_defaults=True))


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest
    spares_release: bool = True  # False where this very folder was given to be judged, and takes this verdict
    fp8_share: float | None = None
    int4_share: float | None = None


def _is_loaded(name: str) -> bool:
    names_own_path = name.startswith("prepared/") and name.endswith(".json")  # the rank files' headers cover the plan
    return not (names_own_path or name.startswith(("inc/", "ranks/", "conversion/", "README.md")))


def is_bundle(folder: Path) -> bool:
    """Whether Kiln wrote this folder. Other tools write files called manifest.json too."""
    path = folder / MANIFEST
    return path.is_file() and b'"kiln_version"' in path.read_bytes()


def read_manifest(bundle: Path) -> Manifest:
    path = bundle / MANIFEST
    if not is_bundle(bundle):
        raise InputError(f"{bundle} is not a bundle: it has no {MANIFEST} from Kiln. `kiln run --output` writes one.")
    advice = f"Delete {bundle}, and prepare it again."
    try:
        document = read_json_object(path)
    except InputError:
        raise InputError(f"{path} is damaged. {advice}") from None
    check_format_version(document.get("format_version"), FORMAT_VERSION, path)
    try:
        return Manifest.model_validate(document)
    except ValidationError as error:
        field = ".".join(map(str, error.errors()[0]["loc"]))
        raise InputError(f"{path} is damaged at '{field}'. {advice}") from None


def damaged_files(bundle: Path, manifest: Manifest, *, served_only: bool = False) -> list[str]:
    """One sentence for each file that is missing, changed, or might be loaded without being listed.

    The model card is never among them. `served_only` also passes over `inc/`, whose configs users edit.
    """
    present = _files_in(bundle)
    listed = [name for name in manifest.files if name != CARD and not (served_only and name.startswith("inc/"))]
    found = files_sha256({name: bundle / name for name in listed if name in present})
    problems = [] if manifest.checksum == manifest.own_checksum() else [f"{MANIFEST} does not match its checksum"]
    for name in listed:
        if name not in present:
            problems.append(f"{name} is missing")
        elif found[name] != manifest.files[name]:
            problems.append(f"{name} does not match its hash")
    unlisted = sorted(present - {MANIFEST, *manifest.files})
    strays = [name for name in unlisted if name.endswith(LOADED_SUFFIXES) and not name.startswith("inc/")]
    return problems + [f"{name} is not in the manifest" for name in strays]


def _files_in(folder: Path) -> set[str]:
    paths = (path for path in folder.rglob("*") if not path.is_dir() or path.is_symlink())
    return {path.relative_to(folder).as_posix() for path in paths} - FORK_NOTES


def describe_problems(bundle: Path, problems: list[str]) -> str:
    more = f"; and {len(problems) - PROBLEMS_SHOWN} more" if len(problems) > PROBLEMS_SHOWN else ""
    return f"The bundle {bundle} is not sound: {'; '.join(problems[:PROBLEMS_SHOWN])}{more}. Prepare it again."


def check_replaceable(folder: Path) -> None:
    """Refuse a folder that holds anything but a bundle, since it would be replaced as a whole."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    if not is_bundle(folder):
        raise InputError(f"{folder} exists and is not a bundle, so Kiln will not replace it. Choose a new folder.")
    if others := sorted(_files_in(folder) - {MANIFEST, *read_manifest(folder).files}):
        raise InputError(
            f"{folder} holds {others[0]}, which is not part of the bundle. Move it, or choose a new folder."
        )
