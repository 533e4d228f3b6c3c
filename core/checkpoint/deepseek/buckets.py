"""Where each hash of an n-gram has its rows in an Engram table."""

from collections.abc import Iterator
from itertools import count, islice
from math import isqrt

from kiln.core.checkpoint.deepseek.config import V4Config


def bucket_sizes(config: V4Config) -> dict[int, list[int]]:
    """The rows of each n-gram length and head in turn, by layer. They are successive primes, so no two agree."""
    primes, hashes = _primes_from(config.engram_vocab_size), (config.engram_max_ngram_size - 1) * config.engram_n_heads
    return {layer: list(islice(primes, hashes)) for layer in config.engram_layer_ids}


def _primes_from(least: int) -> Iterator[int]:
    return (number for number in count(least) if all(number % divisor for divisor in range(2, isqrt(number) + 1)))
