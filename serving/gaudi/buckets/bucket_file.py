"""The file that VLLM_BUCKETING_FROM_FILE names. A bad line crashes the plugin, so Kiln reads it first."""

import ast
import itertools
import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from kiln.core.disk.files import atomic_file, fingerprint
from kiln.core.disk.text import read_text
from kiln.core.errors import InputError
from kiln.serving.flags import flag_value
from kiln.serving.gaudi.buckets.shapes import Limits, Shape, Shapes

DERIVE = "derive"  # in a recipe, in place of a file
MAX_BYTES = 1 << 20
MAX_BUCKETS = 100_000
_HEADING = "# (batch, query tokens, context blocks); a query of 1 is decoding"
_LIMITS = re.compile(r"#\s*For --max-model-len (\d+) --max-num-seqs (\d+) --max-num-batched-tokens (\d+)")


def _limit_flags(limits: Limits) -> list[str]:
    return [word for name, value in asdict(limits).items() for word in (f"--{name.replace('_', '-')}", str(value))]


def write_buckets(path: Path, buckets: Shapes, limits: Limits | None) -> None:
    lines = [_HEADING]
    lines += [f"# For {' '.join(_limit_flags(limits))}"] if limits else []
    for (batch, query), shapes in itertools.groupby([*buckets.prompt, *buckets.decode], lambda shape: shape[:2]):
        lines.append(f"({batch}, {query}, {[context for _, _, context in shapes]})")
    with atomic_file(path) as scratch:
        scratch.write_text("\n".join(lines) + "\n", encoding="ascii")


def is_bucket_file(path: Path) -> bool:
    """Whether Kiln wrote this file."""
    return path.is_file() and path.stat().st_size <= MAX_BYTES and path.read_bytes().startswith(_HEADING.encode())


def read_buckets(path: Path) -> tuple[Shapes, Limits | None]:
    """A file's buckets, and the limits that it says it was made for."""
    text = read_text(path, MAX_BYTES).replace("\xa0", " ")
    shapes: set[Shape] = set()
    for number, line in enumerate(text.splitlines(), 1):
        if code := line.partition("#")[0].strip():
            try:
                shapes.update(itertools.islice(itertools.product(*_dimensions(code)), MAX_BUCKETS + 1))
            except (SyntaxError, ValueError, TypeError, RecursionError):
                raise InputError(
                    f"{path}, line {number}: not a bucket. Write (batch, query, blocks), each a whole number, "
                    "a list of them, or range(first, end, step)."
                ) from None
            if len(shapes) > MAX_BUCKETS:
                raise InputError(f"{path} has more than {MAX_BUCKETS:,} buckets. Use longer steps.")
    buckets = Shapes(*(sorted(shape for shape in shapes if (shape[1] == 1) == decodes) for decodes in (False, True)))
    if not (buckets.prompt and buckets.decode):
        raise InputError(f"{path} needs both prompt buckets and decode ones (query 1). `kiln buckets` writes a file.")
    stated = _LIMITS.search(text)
    return buckets, Limits(*map(int, stated.groups())) if stated else None


def clean_copy(path: Path, cache: Path) -> tuple[Path, Limits | None]:
    """Copy a bucket file as Kiln writes them: the plugin would stumble over a byte-order mark."""
    buckets, limits = read_buckets(path)
    key = fingerprint(asdict(buckets), limits and asdict(limits))[:32]
    copy = cache / "buckets" / key / f"{key}.txt"  # only a folder can be held against pruning
    write_buckets(copy, buckets, limits)
    return copy, limits


def _dimensions(code: str) -> tuple[list[int], list[int], list[int]]:
    line = ast.parse(code, mode="eval").body
    if not isinstance(line, ast.Tuple):
        raise ValueError
    batch, query, blocks = map(_values, line.elts)
    if min(*batch, *query) < 1 or min(blocks) < 0:
        raise ValueError
    return batch, query, blocks


def _values(node: ast.expr) -> list[int]:
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == "range":
        if node.keywords:  # Python's range takes none, and so the plugin would stop too
            raise ValueError
        return list(range(*map(ast.literal_eval, node.args))[: MAX_BUCKETS + 1])
    value = ast.literal_eval(node)
    values = value if isinstance(value, list) else [value]
    if not all(type(item) is int for item in values):
        raise ValueError
    return values


def check_within(stated: Limits, length: int | None, sequences: int | None, flags: Sequence[str]) -> None:
    """Refuse limits above a bucket file's. Beyond its buckets the plugin pads nothing, so each new size compiles."""
    for name, asked in {"max_model_len": length, "max_num_seqs": sequences, "max_num_batched_tokens": None}.items():
        flag, most = f"--{name.replace('_', '-')}", getattr(stated, name)
        passed_on = flag_value(flags, flag) or ""
        if (limit := int(passed_on) if passed_on.isdecimal() else asked or 0) > most:
            raise InputError(
                f"The bucket file goes up to {flag} {most}, and {limit} is needed. "
                "Lower that limit, or make a file for it with `kiln buckets`."
            )
