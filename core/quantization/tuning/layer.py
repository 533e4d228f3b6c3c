"""The steps in which one decoder layer is tuned: each linear of attention, each MLP, and batches of experts."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from kiln.core.calibration.threads import map_in_threads
from kiln.core.models.layers import Experts, Layer
from kiln.core.quantization.tuning.capture import LayerInputs
from kiln.core.quantization.tuning.folds import Folds
from kiln.core.quantization.tuning.groups import GroupTuner, Job, Mlp
from kiln.core.quantization.tuning.hessians import second_moment
from kiln.core.quantization.tuning.matrix import TuningData
from kiln.core.quantization.tuning.report import MatrixReport

# The values in the Hessians and weights of one batch of experts. A card gains most, since it launches fewer kernels.
CPU_BATCH_VALUES, CARD_BATCH_VALUES = 1 << 23, 1 << 29


def experts_at_once(experts: Experts, *, on_cpu: bool) -> int:
    values = max(experts.hidden, experts.width) ** 2 + experts.size // experts.count
    return max(1, (CPU_BATCH_VALUES if on_cpu else CARD_BATCH_VALUES) // values)


def tuned_together(layer: Layer) -> list[tuple[str, ...]]:
    """Each linear of attention by itself, and each MLP's two, which smoothing ties."""
    attention = [linear.name for linear in layer.attention_linears]
    mlps = [linear.name for linear in layer.linears if linear.kind != "router" and linear.name not in attention]
    return [*((name,) for name in attention), *zip(mlps[::2], mlps[1::2], strict=True)]


@dataclass
class LayerTuner:
    job: Job
    layer: Layer
    fit: LayerInputs
    held_out: dict[str, LayerInputs]
    outputs: dict[str, Tensor]  # by group, where the Hessian over the outputs is known
    folds: Folds

    def steps(self, skipped: int, report: Callable[[float], None]) -> Iterator[GroupTuner]:
        """Yield what each step has made, after the first `skipped`. `report` hears the share of the weights done."""
        layer, done = self.layer, 0.0

        def count(weights: int) -> None:
            nonlocal done
            report(min((done := done + weights / layer.size), 0.99))

        linears = [partial(self._tune_linears, names) for names in tuned_together(layer)]
        for step in linears[skipped:]:
            step(tuner := GroupTuner(self.job, self.folds, count))
            yield tuner

        if (experts := layer.experts) and experts.matrices(0)[0] in self.job.groups:
            size = experts_at_once(experts, on_cpu=self.job.device.type == "cpu")
            batches = [range(experts.count)[at : at + size] for at in range(0, experts.count, size)]
            batches = batches[max(skipped - len(linears), 0) :]
            tune = partial(self._tune_experts, experts, second_moment(self.fit.of_all_experts(), self.job.dtype))
            with closing(map_in_threads(lambda at: tune(batches[at]), len(batches), self.job.device)) as tuners:
                for batch, tuner in zip(batches, tuners, strict=True):
                    yield tuner
                    count(len(batch) * experts.size // experts.count)

    def _tune_linears(self, names: tuple[str, ...], tuner: GroupTuner) -> None:
        if len(names) == 1:
            tuner.tune({names[0]: self._data(names[0])})
            return
        gate_up, down = names
        tuner.tune_mlps([Mlp(gate_up, down, self._data(gate_up), self._data(down))], down in self.folds.downs)

    def _tune_experts(self, experts: Experts, prior: Tensor, batch: range) -> GroupTuner:
        tuner, mlps = GroupTuner(self.job, self.folds), []
        for expert in batch:
            gate_up, down = experts.matrices(expert)
            fit = self.fit.of_expert(expert)
            held_out = {text: pair for text, inputs in self.held_out.items() if (pair := inputs.of_expert(expert))}
            if not (fit and held_out):
                tuner.reports += [MatrixReport(name, tuned=False, error_ratios={}) for name in (down, gate_up)]
                continue
            outer = TuningData(fit[0], {text: pair[0] for text, pair in held_out.items()}, prior=prior)
            inner = TuningData(
                fit[1], {text: pair[1] for text, pair in held_out.items()}, self.outputs.get(experts.name)
            )
            mlps.append(Mlp(gate_up, down, outer, inner))
        tuner.tune_mlps(mlps, experts.name in self.folds.downs)
        return tuner

    def _data(self, name: str) -> TuningData:
        held_out = {text: inputs.of_linear(name) for text, inputs in self.held_out.items()}
        return TuningData(self.fit.of_linear(name), held_out, self.outputs.get(name))
