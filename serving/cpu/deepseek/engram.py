"""V4.1's Engram: hashes of the last few tokens fetch rows of a table, which join each stream as far as they suit it."""

from functools import cache
from itertools import accumulate
from pathlib import Path

import numpy as np
import torch
from tokenizers import Regex, Tokenizer, normalizers
from torch import Tensor
from torch.nn.functional import pad

from kiln.core.checkpoint.deepseek.buckets import bucket_sizes
from kiln.core.checkpoint.deepseek.shares import dequantize_blocks
from kiln.core.errors import InputError
from kiln.kernels.mxfp4 import GROUP
from kiln.serving.cpu.deepseek.state import Rows, Step
from kiln.serving.cpu.deepseek.weights import Weights, unit_rms

SEED_PER_LAYER = 10007
LEAST_MATCH = 1e-6


@cache
def token_classes(tokenizer_file: Path) -> Tensor:
    """Each token's class, numbered as they first appear. Tokens that differ in case, accents or spacing share one."""
    if not tokenizer_file.is_file():
        raise InputError(f"Engram hashes need {tokenizer_file}. Copy the model's own into the folder.")
    tokenizer, strip = Tokenizer.from_file(str(tokenizer_file)), normalizers.Strip()
    steps = [normalizers.NFKC(), normalizers.NFD(), normalizers.StripAccents(), normalizers.Lowercase()]
    fold = normalizers.Sequence([*steps, normalizers.Replace(Regex(r"[ \t\r\n]+"), " ")])

    def spelling(token: int) -> str:
        text: str = tokenizer.decode([token], skip_special_tokens=False)
        if "\N{REPLACEMENT CHARACTER}" in text:  # part of a character
            return str(tokenizer.id_to_token(token))
        folded = fold.normalize_str(text)
        return " " if folded == " " else strip.normalize_str(folded) or text

    classes: dict[str, int] = {}
    return torch.tensor(
        [classes.setdefault(spelling(token), len(classes)) for token in range(tokenizer.get_vocab_size())]
    )


class Engram:
    def __init__(self, weights: Weights, layer: int) -> None:
        config, prefix = weights.config, f"layers.{layer}.engram"
        self._config, self._classes = config, token_classes(weights.folder / "tokenizer.json")
        count = config.engram_compressed_vocab_size
        if len(self._classes) > config.vocab_size or int(self._classes.max()) + 1 != count:
            raise InputError(
                f"The tokenizer in {weights.folder} has {len(self._classes)} tokens in {int(self._classes.max()) + 1} "
                f"classes, but config.json says {config.vocab_size} in {count}. It must be the model's own."
            )
        self._classes = pad(self._classes, (0, config.vocab_size - len(self._classes)))  # ids that no text has
        # Odd, and small enough that a class times one fits in 63 bits.
        drawn = np.random.default_rng(SEED_PER_LAYER * layer).integers(
            (2**63 - 1) // count // 2, size=config.engram_max_ngram_size
        )
        self._multipliers = torch.from_numpy(2 * drawn + 1)
        sizes = bucket_sizes(config)[layer]
        self._sizes, self._offsets = torch.tensor(sizes), torch.tensor([0, *accumulate(sizes[:-1])])

        assert weights.tables, "a model with Engram layers has their tables"
        # Mapped whole by every rank: the pages are shared, and only the rows that are hit are ever read.
        self._table, self._scales = (weights.tables.rows(f"{prefix}.embed.{part}") for part in ("weight", "scale"))
        self._project = weights.matrix(f"{prefix}.wkv")
        self._match_weight = weights.float32(f"{prefix}.q_weight") * weights.float32(f"{prefix}.k_weight")
        self.state = [Rows(f"{prefix}.classes", 1, torch.float32)]  # which holds a vocabulary's numbers exactly

    def __call__(self, streams: Tensor, step: Step) -> Tensor:
        rows, epsilon = self.table_rows(step).flatten(), self._config.rms_norm_eps
        fetched = dequantize_blocks(self._table.view(torch.uint8)[rows], self._scales[rows], (1, GROUP))
        projected = self._project(fetched.view(len(streams), -1).to(streams.dtype)).unflatten(1, (-1, streams.shape[2]))
        keys, value = projected[:, :-1], projected[:, -1:]
        match = (unit_rms(streams, epsilon) * unit_rms(keys, epsilon) * self._match_weight).sum(2, keepdim=True)
        match *= streams.shape[2] ** -0.5
        gate = match.abs().clamp(min=LEAST_MATCH).sqrt().copysign(match).sigmoid()
        return (streams + gate * value).to(streams.dtype)

    def table_rows(self, step: Step) -> Tensor:
        """[T, hashes]: for n-grams of two tokens and up, one row for each head. Padding stands before each text."""
        (history,) = self.state
        history.write(step, step.requests, step.positions, self._classes[step.tokens, None])
        positions = step.positions[:, None] - torch.arange(len(self._multipliers))
        classes = history.read(step, step.requests[:, None], positions.clamp(min=0))[..., 0].long()
        terms = classes.where(positions >= 0, self._classes[self._config.engram_pad_token_id]) * self._multipliers
        hashes = torch.stack(list(accumulate(terms.unbind(1), torch.bitwise_xor))[1:], dim=1)
        return hashes.repeat_interleave(self._config.engram_n_heads, dim=1) % self._sizes + self._offsets
