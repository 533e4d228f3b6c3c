"""What one pass over a model's layers takes in time and memory, from their shapes and the host's rates."""

from dataclasses import dataclass
from functools import cached_property

from kiln.core.calibration.attention import QUERY_BLOCK
from kiln.core.calibration.batching import largest_batch
from kiln.core.calibration.layerwise import HEAD_TOKENS
from kiln.core.calibration.rounds import batch_tokens
from kiln.core.calibration.threads import side_by_side
from kiln.core.host.accelerators import DeviceName
from kiln.core.models.architecture import Architecture
from kiln.core.models.layers import Layer
from kiln.core.planning.probe import Rates
from kiln.core.quantization.tuning.layer import experts_at_once
from kiln.core.quantization.tuning.matrix import VALIDATION_TOKENS
from kiln.core.quantization.tuning.texts import BATCH_TOKENS
from kiln.kernels.cores import thread_budget

# Rough figures. docs/benchmarks.md sets the forecasts that they give beside real runs.
PRODUCT_SHARE = 0.8  # of the probe's rate, that a whole pass reaches in its products
ATTENTION_SHARE = 0.4
ACTIVATION_PASSES = 6  # over each value that a matrix takes or gives
LOADING_BYTES = 24  # streamed for each weight that is read and cast, page faults included
SOLVER_SHARE = 0.5
ROUNDING_BYTES = 600  # streamed for each weight that is tuned
MATRIX_S = 0.02  # of Python, for each matrix that is tuned
SPARE_BYTES = 400 << 20  # that the allocator keeps

Shape = tuple[int, int]  # [out, in]


@dataclass(frozen=True)
class Costs:
    architecture: Architecture
    rates: Rates
    device: DeviceName
    bf16: bool

    def pass_seconds(self, tokens: float, length: float, rounds: float = 1) -> float:
        """For that many tokens in texts of that length. Each round loads every layer."""
        rates, seconds = self.rates, 0.0
        for layer in self.architecture.layers:
            attention = 2 * self.architecture.heads * self._head_size(layer) * length
            values = sum(share * sum(shape) for shape, share in self._matrices(layer))
            token = 2 * self.architecture.active_size(layer) / (PRODUCT_SHARE * rates.flop)
            token += attention / (ATTENTION_SHARE * rates.float32_flop)
            token += ACTIVATION_PASSES * self._width * values / rates.streamed_bytes
            seconds += tokens * token + rounds * LOADING_BYTES * layer.size / rates.streamed_bytes
        return seconds

    def head_seconds(self, tokens: float) -> float:
        vocabulary, rates = self.architecture.config.vocab_size, self.rates
        return (
            tokens
            * vocabulary
            * (2 * self.architecture.hidden / (PRODUCT_SHARE * rates.flop) + 60 / rates.streamed_bytes)
        )

    def tuning_seconds(self, tokens: int, length: float) -> float:
        rates, seconds = self.rates, self.pass_seconds(tokens, length)
        for layer in self.architecture.layers:
            counts = [1] * len(layer.linears) + [layer.experts.count if layer.experts else 0] * 2
            for ((rows, depth), share), count in zip(self._matrices(layer), counts, strict=False):
                validated = min(2 * VALIDATION_TOKENS * count, tokens * share / 7)  # a seventh is held out
                products = 1.1 * tokens * share * depth**2 + 4 * validated * rows * depth
                seconds += products / (PRODUCT_SHARE * rates.flop)
                seconds += count * depth**2 * (depth / 3 + rows) / (SOLVER_SHARE * rates.float32_flop)
                seconds += count * (MATRIX_S + ROUNDING_BYTES * depth * (rows + depth / 4) / rates.streamed_bytes)
        return seconds

    def pass_bytes(self, longest: int, round_tokens: int, at_once: int | None = None) -> int:
        """One layer, the batches that are in it, and what waits for the later layers of a round."""
        architecture, config = self.architecture, self.architecture.config
        batch = max(batch_tokens(architecture, self.device), largest_batch(longest) if architecture.family.packs else 0)
        batch, peak = max(min(batch, round_tokens + longest), longest), 0
        for layer in architecture.layers:
            experts = layer.experts.size if layer.experts else 0
            widest = max((max(shape) for shape, _ in self._matrices(layer)), default=0)
            values = batch * (2 * widest + 10 * architecture.hidden) + 2 * experts // (
                layer.experts.count if layer.experts else 1
            )
            scores = 4 * 4 * architecture.heads * QUERY_BLOCK * longest
            working = self._width * values + scores + batch * layer.state_values
            weights = (self._width + 1) * (layer.size - experts) + 2 * experts
            peak = max(peak, weights + (at_once or self._at_once) * working)
        waiting = len(architecture.layers) * (getattr(config, "hidden_size_per_layer_input", None) or 0)
        waiting += 2 * max(layer.cached_values for layer in architecture.layers) * architecture.shares_cache
        waiting += 4 * max(map(self._head_size, architecture.layers))  # rotary tables
        towers = (architecture.outer_size - self._table) * self._width * 2 * architecture.sees_images
        return SPARE_BYTES + peak + self._width * (round_tokens + longest) * waiting + towers

    def head_bytes(self) -> int:
        """With both mapped heads, which are compared, and a few tables of logits."""
        return SPARE_BYTES + (self._width + 2) * self._table + 5 * 4 * HEAD_TOKENS * self.architecture.config.vocab_size

    def tuning_bytes(self, tokens: int) -> int:
        architecture, peak = self.architecture, 0
        for layer in architecture.layers:
            inputs = [2 * tokens * share * depth for (_, depth), share in self._matrices(layer)] or [0]
            dense = [self._solving_bytes(linear.shape) for linear in layer.linears]
            solving = max(dense, default=0) + 4 * max((one.shape[0] * one.shape[1] for one in layer.linears), default=0)
            if experts := layer.experts:
                one = sum(self._solving_bytes(shape) for shape, _ in self._matrices(layer)[-2:])
                one += 4 * tokens * architecture.hidden // experts.count
                at_once = min(experts.count, self._at_once * experts_at_once(experts, on_cpu=True))
                solving = max(solving, at_once * one + 4 * experts.hidden**2 + 4 * tokens * experts.hidden)
            passing = (
                self.pass_bytes(BATCH_TOKENS, tokens, at_once=1) + 3 * 4 * architecture.heads * BATCH_TOKENS**2 // 2
            )
            peak = max(peak, int(sum(inputs) + max(inputs)) + max(passing, SPARE_BYTES + solving + layer.size))
        return peak + 2 * 2 * tokens * architecture.hidden + 3 * 4 * architecture.hidden**2

    def _solving_bytes(self, shape: Shape) -> int:
        """The Hessian, the weight three times in float32 and twice in FP8, and each thread's slab."""
        rows, depth = shape
        return 4 * depth**2 + 10 * rows * depth + self._at_once * 3 * 4 * depth * min(rows, 1024)

    def _matrices(self, layer: Layer) -> list[tuple[Shape, float]]:
        """Each with how often a token meets it. The last two stand for all experts."""
        found: list[tuple[Shape, float]] = [(linear.shape, 1) for linear in layer.linears]
        if experts := layer.experts:
            chosen = experts.count * (1 - (layer.size - self.architecture.active_size(layer)) / experts.size)
            found += [((sum(experts.first_rows), experts.hidden), chosen), ((experts.hidden, experts.width), chosen)]
        return found

    def _head_size(self, layer: Layer) -> int:
        return layer.latent.plain + layer.latent.rotary if layer.latent else layer.head_size

    @property
    def _width(self) -> int:
        return 2 if self.bf16 or self.device != "cpu" else 4

    @property
    def _table(self) -> int:
        return int(self.architecture.config.vocab_size * self.architecture.hidden)

    @cached_property
    def _at_once(self) -> int:
        return side_by_side(thread_budget())
