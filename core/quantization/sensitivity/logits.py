"""From the last layer's output to logits."""

from torch import Tensor

from kiln.core.calibration.layerwise import LayerwiseModel

HEAD_TOKENS = 256  # at a time: each has a row as long as the vocabulary


class Head:
    def __init__(self, model: LayerwiseModel) -> None:
        config = model.checkpoint.architecture.config
        self._norm = model.final_norm
        self._weight = model.checkpoint.tensors.read(model.checkpoint.head_weight).to(model.device, model.dtype)
        self._divisor = getattr(config, "logits_scaling", 1)
        self._cap = getattr(config, "final_logit_softcapping", None)

    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, hidden] -> float32 [tokens, vocabulary]."""
        logits = (self._norm(hidden) / self._divisor @ self._weight.T).float()
        return (logits / self._cap).tanh() * self._cap if self._cap else logits
