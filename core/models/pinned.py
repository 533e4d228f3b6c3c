"""A checkpoint with the hashes of its files, from which cache keys are made."""

from dataclasses import dataclass, replace

from kiln.core.checkpoint.files import ADAPTER_CONFIG, PROCESSOR_FILES, TOKENIZER_FILES, is_weights
from kiln.core.disk.cache import input_key
from kiln.core.disk.files import fingerprint
from kiln.core.models.checkpoint import Checkpoint


@dataclass(frozen=True)
class Model:
    checkpoint: Checkpoint
    digests: dict[str, str]  # file -> sha256, of the files that were given: an adapter's and its base's
    is_imported: bool = False  # `checkpoint` was made from those

    def served_at(self, context: int) -> "Model":
        return replace(self, checkpoint=self.checkpoint.served_at(context))

    @property
    def weights_key(self) -> str:
        names = ["config.json", *sorted(name for name in self.digests if is_weights(name) or name == ADAPTER_CONFIG)]
        return fingerprint([self.digests[name] for name in names])

    @property
    def values_key(self) -> str:
        """A hash of what it computes with, which also depends on how it is read, and on the served limit."""
        checkpoint, key = self.checkpoint, self.weights_key
        key = input_key("import", key) if self.is_imported else key
        key = input_key("dequantize", key) if checkpoint.is_fp8 else key
        return (
            fingerprint(key, factors) if (factors := checkpoint.architecture.rope_factors(checkpoint.context)) else key
        )

    @property
    def tokenizer_key(self) -> str:
        """The family is part of it, because transformers picks the tokenizer's class by it."""
        files = {name: digest for name, digest in self.digests.items() if name in (*TOKENIZER_FILES, *PROCESSOR_FILES)}
        return fingerprint(files, self.checkpoint.architecture.model_type)
