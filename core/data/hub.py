"""Datasets on the Hugging Face hub: which files make up a config's split at a commit, and fetching them."""

import json
import logging
import re
from contextlib import suppress
from dataclasses import asdict, dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, hf_hub_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError, RevisionNotFoundError

from kiln.core.checkpoint.hub_access import LOOKUP_TIMEOUT_SECONDS, ask, is_refusal
from kiln.core.data.formats.readers import READABLE, is_data_file
from kiln.core.data.options import Options, choose_split
from kiln.core.disk.files import fingerprint, write_json
from kiln.core.errors import InputError, KilnError

log = logging.getLogger(__name__)

DOWNLOAD_LIMIT_BYTES = 20_000_000_000
# Without configs in the dataset's card, the hub finds splits by these words in the files' paths.
SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev"},
    "test": {"test", "testing", "eval", "evaluation"},
}


class HubLookupError(Exception):
    """A dataset is not on the hub. The text continues a sentence that says it may be a mistyped path."""


@dataclass(frozen=True)
class Listing:
    commit: str
    sizes: dict[str, int]  # by file
    configs: list[dict[str, Any]]  # as the dataset's card declares them


def find_files(repository: str, revision: str | None, options: Options) -> tuple[str, list[str]]:
    """The commit that `revision` points to, and the names of the files to read."""
    listing = _look_up(repository, revision)
    sizes = {name: size for name, size in listing.sizes.items() if is_data_file(name)}
    names = sorted(sizes)
    if options.config or options.split or not options.files:
        if listing.configs or options.config:
            splits = _declared_splits(_choose_config(repository, listing.configs, options.config), names)
        else:
            splits = _splits_by_name(names)
        names = choose_split(repository, splits, options.split)
    names = [name for name in names if options.selects(name)]
    if not names:
        matching = f" that match {options.files}" if options.files else ""
        raise InputError(f"The dataset {repository} has no data files{matching}. Kiln reads {READABLE}, not scripts.")
    if (total := sum(sizes[name] for name in names)) > DOWNLOAD_LIMIT_BYTES:
        raise InputError(
            f"The dataset {repository} would download {total / 1e9:,.0f} GB, and the limit is "
            f"{DOWNLOAD_LIMIT_BYTES / 1e9:.0f} GB. Choose some of its files, as in {repository}#files={names[0]}"
        )
    return listing.commit, names


def download(repository: str, commit: str, name: str) -> Path:
    try:
        return Path(hf_hub_download(repository, name, repo_type="dataset", revision=commit))
    except GatedRepoError:
        raise _gated(repository) from None
    except Exception as error:  # the hub's client lets through those of its HTTP library, which differs by version
        raise InputError(
            f"Cannot download {name} of the dataset {repository} ({_first_line(error)}). "
            "Check the network and the free space for HF_HOME, and try again."
        ) from None


def _look_up(repository: str, revision: str | None) -> Listing:
    """Ask the hub for a dataset's files.

    The answer is kept beside the Hugging Face cache, for when the hub cannot be reached.
    """
    kept = Path(constants.HF_ASSETS_CACHE) / "kiln" / f"{fingerprint(repository, revision or 'main')}.json"
    try:
        info: Any = ask(
            lambda: HfApi().dataset_info(
                repository, revision=revision, files_metadata=True, timeout=LOOKUP_TIMEOUT_SECONDS
            )
        )
    except GatedRepoError:
        raise _gated(repository) from None
    except RevisionNotFoundError:
        raise InputError(
            f"The dataset {repository} has no revision {revision}. Name a branch, tag or commit."
        ) from None
    except (RepositoryNotFoundError, HFValidationError):
        raise HubLookupError(
            "the Hugging Face hub has no such dataset. Check the name; for a private dataset, set HF_TOKEN."
        ) from None
    except Exception as error:  # as in `download`
        if not is_refusal(error):
            with suppress(OSError, ValueError, TypeError):
                last = Listing(**json.loads(kept.read_bytes()))
                log.warning(
                    "The hub cannot be reached, so %s is taken as it last was, at commit %s.", repository, last.commit
                )
                return last
        raise HubLookupError(
            f"the Hugging Face hub cannot be asked for it ({_first_line(error)}). "
            "Check the name and the network, or download the dataset and name its folder."
        ) from None
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
    listing = Listing(str(info.sha), sizes, (info.card_data or {}).get("configs") or [])
    with suppress(OSError, KilnError):  # a cache may be shared, and read-only
        write_json(kept, asdict(listing))
    return listing


def _choose_config(repository: str, configs: list[dict[str, Any]], wanted: str | None) -> dict[str, Any]:
    by_name = {str(config.get("config_name", "default")): config for config in configs} or {"default": {}}
    defaults = [name for name, config in by_name.items() if config.get("default") or len(by_name) == 1]
    name = wanted or next(iter(defaults), "default")
    if name not in by_name:
        problem = f"has no config named {wanted}" if wanted else "has several configs"
        raise InputError(
            f"The dataset {repository} {problem}. Add #config=NAME with one of: {', '.join(list(by_name)[:20])}."
        )
    return by_name[name]


def _declared_splits(config: dict[str, Any], names: list[str]) -> dict[str, list[str]]:
    folder = f"{config['data_dir'].strip('/')}/" if config.get("data_dir") else ""
    if not config.get("data_files"):
        return _splits_by_name([name for name in names if name.startswith(folder)])
    splits: dict[str, list[str]] = {}
    for entry in _as_list(config["data_files"]):
        split, paths = (entry.get("split", "train"), entry.get("path")) if isinstance(entry, dict) else ("train", entry)
        patterns = [folder + str(path).removeprefix("./").replace("**/", "*") for path in _as_list(paths)]
        splits.setdefault(split, []).extend(
            name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)
        )
    return {split: sorted(set(files)) for split, files in splits.items()}


def _splits_by_name(names: list[str]) -> dict[str, list[str]]:
    splits: dict[str, list[str]] = {}
    for name in names:
        if shard := re.fullmatch(r"data/(\w+)-\d{5}-of-\d{5}.*", name):
            splits.setdefault(shard[1], []).append(name)
            continue
        words = set(re.split(r"[^a-z]+", name.lower()))
        if split := next((split for split, keywords in SPLIT_WORDS.items() if words & keywords), None):
            splits.setdefault(split, []).append(name)
    return splits or {"train": names}


def _gated(repository: str) -> InputError:
    return InputError(f"The dataset {repository} is gated. Accept its terms on the hub, and set HF_TOKEN.")


def _first_line(error: Exception) -> str:
    """Shorten an error. Without URLs, since those of downloads are signed and that of a mirror may hold a password."""
    line = str(error).strip().partition("\n")[0]
    return re.sub(r"\w+://[^\s'\"]+", "...", line)[:200] or type(error).__name__


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
