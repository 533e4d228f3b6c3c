"""Run Kiln's DeepSeek network without vLLM: ranks are threads, and pages are handed out here."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import torch

from kiln.core.checkpoint.deepseek.sizes import page_tokens, recent_tokens
from kiln.kernels.attention import Batch
from kiln.serving.cpu.deepseek.network import Network
from kiln.serving.cpu.deepseek.state import Step
from kiln.serving.cpu.deepseek.weights import Place, Weights


class Peers:
    def __init__(self, size):
        self.parts, self.barrier = [None] * size, threading.Barrier(size, timeout=60)

    def exchange(self, rank, part):
        self.parts[rank] = part
        self.barrier.wait()
        parts = list(self.parts)
        self.barrier.wait()
        return parts

    def place(self, rank, pp, stage):
        reduce, gather = (lambda x: sum(self.exchange(rank, x))), (lambda x: torch.cat(self.exchange(rank, x), -1))
        return Place(len(self.parts), rank, pp, stage, reduce, gather)


def run_network(folder, texts, chunks=(10**6,), tp=1, pp=1, dtype=torch.float32):
    """Each text's logits. They go through together, in steps of `chunks` tokens each; the last size repeats."""
    peers = Peers(tp)
    ranks = [
        [Network(Weights(folder, peers.place(rank, pp, stage), dtype, 240.0)) for stage in range(pp)]
        for rank in range(tp)
    ]

    def run(stages):
        try:
            return _run_rank(stages, texts, chunks)
        except Exception:
            peers.barrier.abort()
            raise

    with ThreadPoolExecutor(tp) as pool:
        return next(iter(list(pool.map(run, ranks))))


def _run_rank(stages, texts, chunks):
    config, state = stages[0].config, [rows for stage in stages for rows in stage.state]
    page, longest = page_tokens(config, 8), max(map(len, texts))
    table = torch.randperm(len(texts) * -(-longest // page), generator=torch.Generator().manual_seed(0)).view(
        len(texts), -1
    )
    for rows in state:
        rows.pages = torch.full((table.numel(), page // rows.tokens_per_row, rows.width), torch.nan, dtype=rows.dtype)
    logits, done, sizes = [[] for _ in texts], 0, list(chunks)
    while done < longest:
        stop = done + (sizes.pop(0) if len(sizes) > 1 else sizes[0])
        active = [number for number, text in enumerate(texts) if len(text) > done]
        spans = [torch.arange(done, min(stop, len(texts[number]))) for number in active]
        slots = torch.cat(
            [table[number, span // page] * page + span % page for number, span in zip(active, spans, strict=True)]
        )
        starts, lengths = torch.tensor([0, *accumulate(map(len, spans))]), torch.stack([span[-1] + 1 for span in spans])
        batch = Batch(slots, table[active].int(), starts.int(), lengths.int())
        tokens, residual = torch.tensor([token for number in active for token in texts[number][done:stop]]), None
        for stage in stages:
            residual = stage.run(Step(tokens, torch.cat(spans), {rows.name: batch for rows in stage.state}), residual)
        parts = stages[-1].logits(stages[-1].hidden(residual)).split(starts.diff().tolist())
        for number, part in zip(active, parts, strict=True):
            logits[number].append(part)
        done = stop
        for rows in (rows for rows in state if rows.is_recent):  # as vLLM frees them
            rows.pages[table[:, : max(done + 1 - recent_tokens(config), 0) // page]] = torch.nan
    return [torch.cat(parts).float() for parts in logits]
