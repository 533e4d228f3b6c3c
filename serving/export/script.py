"""The script that checks the weights and starts vLLM. Every exported way to serve runs this one."""

import shlex
from collections.abc import Mapping
from pathlib import Path

import jinja2

from kiln.core.disk.files import fingerprint
from kiln.serving.export.release import BUCKETS_FILE, BUCKETS_VARIABLE, PORT, Exported
from kiln.serving.gaudi.compile_cache import CACHE_VARIABLE, LIMIT_MEGABYTES

SCRIPT, ENVIRONMENT, HASHES, SITE = "serve.sh", "serve.env", "weights.sha256", "site"


def render(template: str, **values: object) -> str:
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    environment.filters["quote"] = shlex.quote
    return environment.from_string(Path(__file__).with_name(template).read_text(encoding="utf-8")).render(values)


def script_files(release: Exported, hashes: Mapping[str, str], weights: str | None) -> dict[str, str]:
    """The script and all that it reads. `weights` is their folder, if that lies beside it."""
    settings = [
        f"unset {name}" if value is None else f"export {name}={shlex.quote(value)}"
        for name, value in sorted(release.env.items())
    ]
    script = render(
        "serve.sh.jinja",
        release=release,
        flags=flag_lines(release.flags),
        weights=weights,
        port=PORT,
        graphs_key=fingerprint(hashes, release.flags, release.env, release.buckets)[:16],
        names={"buckets": BUCKETS_VARIABLE, "graphs": CACHE_VARIABLE},
        megabytes=LIMIT_MEGABYTES,
    )
    return {
        SCRIPT: script,
        ENVIRONMENT: "\n".join([f"# The environment of vLLM, which {SCRIPT} reads.", *settings, ""]),
        HASHES: hash_list(hashes),
        **({BUCKETS_FILE: release.buckets} if release.buckets else {}),
        **{f"{SITE}/{name}": text for name, text in release.site.items()},
    }


def hash_list(hashes: Mapping[str, str]) -> str:
    """As `sha256sum --check` reads it."""
    return "".join(f"{digest}  {name}\n" for name, digest in sorted(hashes.items()))


def flag_lines(flags: list[str]) -> list[str]:
    """Each flag with its values, quoted for a shell."""
    lines: list[list[str]] = []
    for word in flags:
        lines += [[]] if word.startswith("--") or not lines else []
        lines[-1].append(word)
    return [*map(shlex.join, lines)]
