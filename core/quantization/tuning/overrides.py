"""Read tuning's result: a folder with a file of overriding tensors for each layer."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from kiln.core.checkpoint.files import read_json_object
from kiln.core.disk.formats import check_format_version
from kiln.core.errors import KilnError
from kiln.core.quantization.tuning.report import FORMAT_VERSION

REPORT_FILE = "report.json"  # written last


class Overrides(Mapping[str, Tensor]):
    """Tuned tensors by their names in the bundle. Smoothing ties them together, so use all of them or none."""

    def __init__(self, folder: Path) -> None:
        if not (folder / REPORT_FILE).is_file():
            raise KilnError(f"Tuning in {folder} has not finished. Run it again; it resumes.")
        report = read_json_object(folder / REPORT_FILE)
        check_format_version(report.get("format_version"), FORMAT_VERSION, folder / REPORT_FILE)
        matrices = (matrix for layer in report["layers"] for matrix in layer["matrices"])
        self.norms: dict[str, str] = {one["node"]: one["norm"] for one in matrices if "norm" in one}  # by linear
        self._files: dict[str, Path] = {}
        self.files = [layer_file(folder, index) for index in range(len(report["layers"]))]
        for path in self.files:
            try:
                with safe_open(path, framework="pt") as file:
                    self._files |= dict.fromkeys(file.keys(), path)
            except (OSError, SafetensorError):
                raise KilnError(f"{path} is missing or damaged. Run tuning again; it replaces the file.") from None

    def __getitem__(self, name: str) -> Tensor:
        with safe_open(self._files[name], framework="pt") as file:
            return file.get_tensor(name)

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


def layer_file(folder: Path, index: int) -> Path:
    return folder / f"layer-{index:04d}.safetensors"
