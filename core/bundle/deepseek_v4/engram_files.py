"""V4.1's Engram tables: one file that all ranks map on the host, and for each rank a JSON file that points into it."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from kiln.core.checkpoint.deepseek.buckets import bucket_sizes
from kiln.core.checkpoint.deepseek.catalog import Catalog
from kiln.core.checkpoint.deepseek.names import LOOKUP_TABLE
from kiln.core.checkpoint.deepseek.prepared import ENGRAM_FILE, PREPARED
from kiln.core.checkpoint.deepseek.shares import checked, decode_scales, row_pieces
from kiln.core.checkpoint.files import read_json_object
from kiln.core.checkpoint.streamed_file import Entries, write_streamed
from kiln.core.checkpoint.tensors import TensorInfo, read_header
from kiln.core.disk.files import file_sha256, write_json
from kiln.core.disk.ledger import Ledger


def engram_entries(catalog: Catalog) -> Entries:
    return {name: (info.dtype, info.shape) for name, info in catalog.info.items() if LOOKUP_TABLE.fullmatch(name)}


def write_engram_files(
    ledger: Ledger, address: Path | None, catalog: Catalog, tp: int, revision: str, advance: Callable[[int], None]
) -> dict[str, Any]:
    """Write the tables and return their entries in the manifest. The fork needs the bundle's absolute `address`."""

    def pieces(name: str) -> Iterator[Tensor]:
        for rows in row_pieces(catalog, name, 0, catalog.info[name].shape[0]):
            checked(decode_scales(rows.max()) if name.endswith(".scale") else rows, name)
            yield rows

    if not (entries := engram_entries(catalog)):
        return {"engram_file": None, "engram_host_shards": {}}
    folder = ledger.folder / PREPARED
    path, buckets = folder / ENGRAM_FILE, bucket_sizes(catalog.config)
    digest = write_streamed(ledger, path, entries, {"format": "pt"}, pieces, advance)
    where, shards = {"file": str(_tables(address)), "source_sha256": digest}, {}
    for rank in range(tp):
        tables = {
            name: where | _rank_rows(info, buckets[int(name.split(".")[1])], tp, rank)
            for name, info in read_header(path).items()
            if int(name.split(".")[1]) in buckets
        }
        shard = folder / f"engram-tp{rank}.json"
        place = {"tensor_parallel_size": tp, "tp_rank": rank, "pp_owner": 0, "shared_read_only": True}
        kind = {"storage": "original_safetensors_mmap", "sharding": "complete_hash_heads"}
        write_json(shard, {"format_version": 1, "model_revision": revision, **place, **kind, "tables": tables})
        shards[str(rank)] = {"file": shard.name, "sha256": file_sha256(shard)}
    record = {"file": ENGRAM_FILE, "sha256": digest, "bytes": path.stat().st_size}
    return {"engram_file": record, "engram_host_shards": shards}


def tables_lie_at(bundle: Path, address: Path | None) -> bool:
    """Whether the bundle's files say that it lies at `address`, or with None name no place at all."""
    shards = map(read_json_object, (bundle / PREPARED).glob("engram-tp*.json"))
    return all(table["file"] == str(_tables(address)) for shard in shards for table in shard["tables"].values())


def _tables(address: Path | None) -> Path:
    return (address.resolve() if address else Path()) / PREPARED / ENGRAM_FILE


def _rank_rows(info: TensorInfo, sizes: list[int], tp: int, rank: int) -> dict[str, Any]:
    """Describe one rank's rows of a table, which are those of whole hashes."""
    each = -(-len(sizes) // tp)
    first, last = min(rank * each, len(sizes)), min((rank + 1) * each, len(sizes))
    start, stop, row_bytes = sum(sizes[:first]), sum(sizes[:last]), info.nbytes // info.shape[0]
    return {
        "dtype": info.dtype,
        "shape": info.shape,
        "tensor_offset": info.offset,
        "row_bytes": row_bytes,
        "head_start": first,
        "head_stop": last,
        "head_sizes": sizes[first:last],
        "row_start": start,
        "row_stop": stop,
        "padded_rows": stop - start,
        "shard_offset": info.offset + start * row_bytes,
        "shard_bytes": (stop - start) * row_bytes,
    }
