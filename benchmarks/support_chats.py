"""A request log in the usual shape of production traffic: short questions behind one long system prompt.

The questions are model-written, and the system prompt is made of the packaged calibration texts.
"""

import json
from pathlib import Path
from typing import Any

from kiln.core.data.sources import resolve_source

TOPICS = ("boil an egg", "learn to swim", "save for a holiday", "fix a flat tyre")
TOPICS += ("sort a list in Python", "sleep better", "plant tomatoes", "write a short speech")
FORMS = ("How do I {}?", "Give me three tips on how to {}.")


def write_chats(path: Path, tokenizer: Any, system_tokens: int) -> Path:
    rows = (row for _, some in resolve_source("builtin:calibration").rows(None) for row in some if isinstance(row, str))
    notes = "You are a helpful assistant. These are your notes:\n\n" + "\n\n".join(rows)
    system = {"role": "system", "content": tokenizer.decode(tokenizer.encode(notes[:20_000])[: system_tokens - 5])}
    questions = (form.format(topic) for form in FORMS for topic in TOPICS)
    chats = ({"messages": [system, {"role": "user", "content": question}]} for question in questions)
    path.write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    return path
