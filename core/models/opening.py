"""The architecture or the checkpoint of any family that Kiln knows."""

from pathlib import Path
from typing import Any

from kiln.core.checkpoint.deepseek.config import is_v4_config
from kiln.core.checkpoint.files import read_json_object
from kiln.core.models.architecture import Architecture
from kiln.core.models.checkpoint import Checkpoint, source_architecture
from kiln.core.models.deepseek_v4 import V4Architecture, V4Checkpoint


def open_architecture(raw_config: dict[str, Any]) -> Architecture:
    return V4Architecture(raw_config) if is_v4_config(raw_config) else source_architecture(raw_config)


def open_checkpoint(folder: Path) -> Checkpoint:
    return V4Checkpoint(folder) if is_v4_config(read_json_object(folder / "config.json")) else Checkpoint(folder)
