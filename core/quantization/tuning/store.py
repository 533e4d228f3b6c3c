"""Tuning's folder while it is filled: finished layers, the next layer's input, and the finished steps of that layer."""

from dataclasses import asdict
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

from kiln.core.checkpoint.shard_writer import save_tensors
from kiln.core.disk.files import fingerprint, write_json
from kiln.core.disk.ledger import Ledger
from kiln.core.quantization.tuning.overrides import REPORT_FILE, layer_file
from kiln.core.quantization.tuning.report import LayerReport, MatrixReport, TuneReport
from kiln.core.quantization.tuning.stream import Hidden, Tuning
from kiln.core.quantization.tuning.texts import count_tokens

Tensors = dict[str, Tensor]


class Store:
    def __init__(self, folder: Path, tuning: Tuning) -> None:
        """Of what the folder held, only what came from these inputs is kept."""
        self._folder, self._tuning, self._layers = folder, tuning, tuning.checkpoint.architecture.layers
        ranges, settings = [asdict(row) for row in tuning.scales.rows], tuning.settings
        inputs = tuning.scheme.as_json(), ranges, tuning.parts, asdict(settings), asdict(tuning.budget)
        self._ledger = Ledger(folder, fingerprint(*inputs, len(tuning.channels)))
        self.missing = [index for index in range(len(self._layers)) if not self._ledger.has(layer_file(folder, index))]
        if self.missing:
            self._ledger.remove(folder / REPORT_FILE)

    def resume(self) -> tuple[int, Hidden]:
        """The layer to go on with, and its input, unless it is the first."""
        shares_cache = self._tuning.checkpoint.architecture.shares_cache  # shared keys are not saved
        saved = [index for index in range(self.missing[0] + 1) if self._ledger.has(self._hidden_file(index))]
        return (saved[-1], load_file(self._hidden_file(saved[-1]))) if saved and not shares_cache else (0, {})

    @property
    def lacks_outputs(self) -> bool:
        wanted = self.missing if self._tuning.budget.whole_model else ()
        return not all(self._ledger.has(self._outputs_file(index)) for index in wanted)

    def outputs(self, index: int) -> Tensors:
        """The whole model's Hessians over the outputs of a layer's matrices, if the budget has them."""
        return load_file(self._outputs_file(index)) if self._tuning.budget.whole_model else {}

    def keep_outputs(self, index: int, hessians: Tensors) -> None:
        self._write(self._outputs_file(index), hessians)

    def keep_hidden(self, index: int, hidden: Hidden) -> None:
        self._write(path := self._hidden_file(index), hidden)
        self._ledger.remove(*set(self._folder.glob("hidden-*")) - {path})

    def steps(self, index: int) -> tuple[int, Tensors, list[MatrixReport]]:
        """How many of the layer's steps are kept, and what they made."""
        done, tensors, reports = 0, Tensors(), list[MatrixReport]()
        while self._ledger.has(path := self._steps_file(index, done)):
            done, noted = self._ledger.notes[path]
            tensors |= load_file(path)
            reports += [MatrixReport(**report) for report in noted]
        return done, tensors, reports

    def keep_steps(self, index: int, steps: range, tensors: Tensors, reports: list[MatrixReport]) -> None:
        self._write(self._steps_file(index, steps.start), tensors, [steps.stop, [*map(asdict, reports)]])

    def keep_layer(self, index: int, tensors: Tensors, reports: list[MatrixReport]) -> None:
        self._write(layer_file(self._folder, index), tensors, asdict(LayerReport(self._layers[index].name, reports)))
        self._ledger.remove(*self._folder.glob(f"steps-{index:04d}-*"))

    def finish(self) -> TuneReport:
        notes = [self._ledger.notes[layer_file(self._folder, index)] for index in range(len(self._layers))]
        tokens = {name: count_tokens(part) for name, part in self._tuning.parts.items()}
        report = TuneReport(tokens, [*map(LayerReport.from_dict, notes)])
        self._ledger.remove(*self._folder.glob("hidden-*"), *self._folder.glob("outputs-*"))
        write_json(self._folder / REPORT_FILE, report.as_json())
        self._ledger.add(self._folder / REPORT_FILE)
        return report

    def _write(self, path: Path, tensors: Tensors, note: object = None) -> None:
        save_tensors(tensors, path, {"format": "pt"})
        self._ledger.add(path, note)

    def _hidden_file(self, index: int) -> Path:
        return self._folder / f"hidden-{index:04d}.safetensors"

    def _outputs_file(self, index: int) -> Path:
        return self._folder / f"outputs-{index:04d}.safetensors"

    def _steps_file(self, index: int, first: int) -> Path:
        return self._folder / f"steps-{index:04d}-{first}.safetensors"
