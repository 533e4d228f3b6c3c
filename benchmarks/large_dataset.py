"""Time and peak memory of sampling a large file, beside a small one of the same rows.

    .venv/bin/python benchmarks/large_dataset.py [--gigabytes 5] [--formats jsonl csv] [--folder DIR]

Each file is written from the packaged texts, sampled in a fresh process, and deleted. The exit status is 1 if memory
grew with the file, or if the samples did not come from all over it.
"""

import argparse
import csv
import json
import multiprocessing
import re
import resource
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

from kiln.core.data.sampling import draw_samples
from kiln.core.data.sources import resolve_source

MEGABYTE = 1_000_000
SMALL_BYTES = 20 * MEGABYTE
ALLOWED_GROWTH_BYTES = 200 * MEGABYTE
PARQUET_GROUP_ROWS = 100_000
SAMPLES, MAX_TOKENS = 512, 1024


class Result(NamedTuple):
    seconds: float
    peak_bytes: int
    row_numbers: list[int]


def numbered_texts(total_bytes: int) -> Iterator[str]:
    """Each starts with its number, which shows afterwards where in the file a sample came from."""
    rows = [row for _, rows in resolve_source("builtin:calibration").rows() for row in rows]
    texts = [(text, len(text.encode())) for text in rows if isinstance(text, str)]
    for number, (text, size) in enumerate(cycle(texts)):
        yield f"Row {number}. {text}"
        if (total_bytes := total_bytes - size) <= 0:
            return


def write_jsonl(path: Path, texts: Iterator[str]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)


def write_json(path: Path, texts: Iterator[str]) -> None:
    """One array on one line, which no line-by-line reader could stream."""
    with path.open("w", encoding="utf-8") as file:
        for number, text in enumerate(texts):
            file.write(("," if number else "[") + json.dumps({"text": text}, ensure_ascii=False))
        file.write("]")


def write_csv(path: Path, texts: Iterator[str]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write("id,text\r\n")
        csv.writer(file).writerows(enumerate(texts))


def write_parquet(path: Path, texts: Iterator[str]) -> None:
    """Uncompressed, since repeated texts would shrink to nearly nothing."""
    import pyarrow.parquet

    schema = pyarrow.schema({"text": pyarrow.string()})
    with pyarrow.parquet.ParquetWriter(path, schema, compression="none", use_dictionary=False) as writer:
        while group := list(islice(texts, PARQUET_GROUP_ROWS)):
            writer.write_table(pyarrow.table({"text": group}, schema))


WRITERS: dict[str, Callable[[Path, Iterator[str]], None]] = {
    "jsonl": write_jsonl,
    "json": write_json,
    "csv": write_csv,
    "parquet": write_parquet,
}


def write(path: Path, total_bytes: int) -> None:
    WRITERS[path.suffix[1:]](path, numbered_texts(total_bytes))


def sample(path: Path, model: str) -> Result:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    start = time.perf_counter()
    samples = draw_samples(resolve_source(str(path)), tokenizer, count=SAMPLES, max_tokens=MAX_TOKENS)
    seconds = time.perf_counter() - start
    numbers = [int(re.findall(r"Row (\d+)\.", tokenizer.decode(tokens))[0]) for tokens in samples.tokens]
    return Result(seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, numbers)


def measure(path: Path, total_bytes: int, model: str) -> Result:
    # One process per call, so that no peak carries over from writing or from an earlier file.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        pool.submit(write, path, total_bytes).result()
        result = pool.submit(sample, path, model).result()
    print(
        f"| {path.suffix[1:]} | {path.stat().st_size / MEGABYTE:,.0f} | {result.seconds:.1f} "
        f"| {result.peak_bytes / MEGABYTE:,.0f} | {min(result.row_numbers):,} to {max(result.row_numbers):,} |",
        flush=True,
    )
    path.unlink()
    return result


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gigabytes", type=float, default=5.0, help="text in the large file")
    parser.add_argument("--formats", nargs="+", choices=list(WRITERS), default=["jsonl"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="whose tokenizer to use")
    parser.add_argument("--folder", default=tempfile.gettempdir(), help="where the files are written")
    arguments = parser.parse_args()
    large_bytes = int(arguments.gigabytes * 1000 * MEGABYTE)
    if large_bytes < SMALL_BYTES:
        parser.error(f"--gigabytes must be at least {SMALL_BYTES / 1000 / MEGABYTE}.")
    if not Path(arguments.folder).is_dir() or shutil.disk_usage(arguments.folder).free < 1.2 * large_bytes:
        parser.error(f"{arguments.folder} has no room for the file. Name another --folder.")
    last_row = sum(1 for _ in numbered_texts(large_bytes)) - 1

    print("| Format | File, MB | Seconds | Peak memory, MB | Rows drawn from |\n|---|---|---|---|---|")
    failures = []
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        for name in arguments.formats:
            path = Path(folder, f"rows.{name}")
            small, large = (measure(path, size, arguments.model) for size in (SMALL_BYTES, large_bytes))
            if large.peak_bytes - small.peak_bytes > ALLOWED_GROWTH_BYTES:
                failures.append(f"{name}: memory grew with the file.")
            if len({10 * number // (last_row + 1) for number in large.row_numbers}) < 10:
                failures.append(f"{name}: a tenth of the file gave no sample.")
    for failure in failures:
        print(failure, file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
