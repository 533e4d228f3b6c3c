"""Put a set of data files into a folder that may hold others, the inputs among them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from kiln.core.disk.files import atomic_file
from kiln.core.errors import InputError
from kiln.core.inc.file_names import FileName
from kiln.core.inc.nodes import Node, ScaleNode
from kiln.core.inc.reading import NodeFile, read_measurements
from kiln.core.inc.writing import measurement_files, scale_files
from kiln.core.numerics.scale_methods import SCALE_METHODS


class OutputFolder:
    """Collects files under scratch names. Use it through `output_folder`."""

    def __init__(self, path: Path, pending: ExitStack) -> None:
        self.path = path
        self.written: list[str] = []
        self._pending = pending
        self._changed: list[FileName] = []

    def add_measurements(self, name: FileName, data: NodeFile[Node], modules: list[str]) -> None:
        if not self._holds(name, data):
            self._changed.append(name)
        self._add(measurement_files(name, data, modules))

    def add_scales(self, name: FileName, data: NodeFile[ScaleNode]) -> None:
        self._add(scale_files(name, data))

    def stale_scale_files(self) -> list[Path]:
        """The scale files left from other measurements. INC would prefer them to the new ones, without a word."""
        scales = [replace(name, method=method.upper()) for name in self._changed for method in SCALE_METHODS]
        unwritten = {file for name in scales for file in (name.json, name.npz)} - set(self.written)
        return [self.path / file for file in sorted(unwritten) if (self.path / file).is_file()]

    def _holds(self, name: FileName, data: NodeFile[Node]) -> bool:
        try:
            return read_measurements(self.path, name).nodes == data.nodes
        except InputError:
            return False

    def _add(self, files: dict[str, bytes]) -> None:
        for name, content in files.items():
            if (self.path / name).is_dir():
                raise InputError(f"Cannot write {self.path / name}: a folder has that name. Move it away.")
            self._pending.enter_context(atomic_file(self.path / name)).write_bytes(content)
            self.written.append(name)


@contextmanager
def output_folder(path: Path, warnings: list[str]) -> Iterator[OutputFolder]:
    """Collect files that reach `path` only if the block succeeds. Stale scale files are renamed, with a warning."""
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file. Give a folder to write into.")
    created = [folder for folder in (path, *path.parents) if not folder.exists()]
    try:
        with ExitStack() as pending:
            folder = OutputFolder(path, pending)
            yield folder
            if stale := folder.stale_scale_files():
                for file in stale:
                    file.replace(file.with_name(f"{file.name}.stale"))
                warnings.append(
                    f"Renamed {len(stale)} scale files, such as {stale[0].name}, to *.stale: "
                    "INC would have used them in place of the new measurements."
                )
    except OSError as error:
        raise InputError(f"Cannot write to {path}: {error.strerror}. Choose another folder.") from None
    finally:
        for new_folder in created:
            with suppress(OSError):  # it holds files unless the block failed
                new_folder.rmdir()
