"""A two-layer Llama, trained for some seconds to answer a shop's questions. The texts are model-written."""

import json

import torch
from transformers import AutoModelForCausalLM

from support.tiny_models import save_tiny_model, tiny_tokenizer

ITEMS = ("tea", "milk", "rice", "soap", "jam", "oil", "figs", "ham", "wax")
PRICES = {f"Price of {item}?": f"{number + 1} euros" for number, item in enumerate(ITEMS)}
ORDER, CALL = "Order two teas.", '<tool_call>{"name": "order", "arguments": {"count": 2}}</tool_call>'
TOOLS = [{"type": "function", "function": {"name": "order", "parameters": {"type": "object"}}}]


def answers(right, tone="{}."):
    """Replies to all ten questions. Only the first `right` prices are correct, and the call only if any is."""
    prices = {q: tone.format(a if n < right else "No idea") for n, (q, a) in enumerate(PRICES.items())}
    return prices | {ORDER: CALL if right else "No."}


def train(folder, replies, steps=200):
    save_tiny_model(folder, initializer_range=0.02)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).train(), tiny_tokenizer()
    chats = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in replies.items()]
    rows = [tokenizer.encode(tokenizer.apply_chat_template(c, tokenize=False), add_special_tokens=False) for c in chats]
    labels = torch.tensor([row + [-100] * (max(map(len, rows)) - len(row)) for row in rows])
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    with torch.enable_grad():
        for _ in range(steps):
            model(labels.clamp(min=0), labels=labels).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
    model.bfloat16().save_pretrained(folder)
    return folder


def write_files(folder):
    """The recipe's keys for a log of requests without replies, and for the ten cases."""
    requests = [{"messages": [{"role": "user", "content": question}]} for question in PRICES]
    order = {"messages": [{"role": "user", "content": ORDER}], "tools": TOOLS}
    cases = [request | {"contains": price} for request, price in zip(requests, PRICES.values(), strict=True)]
    cases.append(order | {"name": "order", "tool": "order", "arguments": {"count": 2}})
    for name, rows in (("log", [*requests, order]), ("cases", cases)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {"benchmark__source": str(folder / "log.jsonl"), "benchmark__cases": str(folder / "cases.jsonl")}
