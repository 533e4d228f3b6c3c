"""A checkpoint with the hashes of its files, from which cache keys are made."""

from dataclasses import dataclass

from kiln.core.checkpoint.source import TOKENIZER_FILES
from kiln.core.disk.cache import input_key
from kiln.core.disk.files import fingerprint
from kiln.core.models.checkpoint import Checkpoint


@dataclass(frozen=True)
class Model:
    checkpoint: Checkpoint
    digests: dict[str, str]  # file -> sha256

    @property
    def weights_key(self) -> str:
        return fingerprint([self.digests[name] for name in ("config.json", *self.checkpoint.tensors.files)])

    @property
    def values_key(self) -> str:
        """A hash of the weights as they are read, which for an FP8 source depends on how it is dequantized."""
        return input_key("dequantize", self.weights_key) if self.checkpoint.is_fp8 else self.weights_key

    @property
    def tokenizer_key(self) -> str:
        """The family is part of it, because transformers picks the tokenizer's class by it."""
        files = {name: digest for name, digest in self.digests.items() if name in TOKENIZER_FILES}
        return fingerprint(files, self.checkpoint.architecture.config.model_type)
