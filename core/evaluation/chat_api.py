"""Real requests to the chat endpoint. Token ids bypass the template, the stop tokens and the parsers; these do not."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import Any

from kiln.core.data.samples import ChatSample
from kiln.core.evaluation.client import Completions, RequestError
from kiln.core.evaluation.gaps import Gap

ChatRequest = dict[str, Any]

HELD_OUT_CHATS = 4
# The first invites a short reply, which shows the stop token. The second must make a longer prompt.
PROBES: tuple[ChatRequest, ...] = tuple(
    {"messages": [{"role": "user", "content": text}]} for text in ("Hi", "Hi, what is two and two? Answer in one word.")
)
TEMPLATE, STOP_TOKEN, CHAT_ENDPOINT = "chat template", "stop tokens", "chat endpoint"
OTHER_PROMPTS = Gap(TEMPLATE, "its chat template makes other prompts than the original's", "faithful", "fail")


@dataclass(frozen=True)
class ChatAnswer:
    refusal: int = 0  # the status, if it was refused
    wants_parser: bool = False  # it was refused for its tools
    prompt_count: int = 0  # tokens
    prompt: list[int] = field(default_factory=list)  # this and the next where the server gives ids
    tokens: list[int] = field(default_factory=list)
    stopped: bool = False  # by itself, and not for length
    streams: bool = False  # streamed, it came to an end, from a prompt of the same length
    day: str = ""  # a template may hold the date, so prompts of two days cannot be compared


def choose_requests(chats: Iterable[ChatSample], room: int) -> tuple[ChatRequest, ...]:
    """The probes, and held-out chats whose whole prompts fit. Half of those have tools, if enough chats do."""
    fitting = [chat.request for chat in chats if chat.whole_prompt <= room]
    with_tools = [request for request in fitting if "tools" in request][: HELD_OUT_CHATS // 2]
    return (*PROBES, *[*with_tools, *(request for request in fitting if request not in with_tools)][:HELD_OUT_CHATS])


def ask_chat(server: Completions, request: ChatRequest, max_tokens: int) -> ChatAnswer:
    day = date.today().isoformat()
    try:
        answer = server.chat(request, max_tokens=max_tokens, **server.optional(return_token_ids=True))
        chunks = list(server.stream_chat(request, max_tokens=max_tokens))
    except RequestError as error:
        if not error.is_refusal:
            raise
        return ChatAnswer(error.status, "tools" in request and "tool-call-parser" in (error.quote or ""))
    choice, count = answer["choices"][0], (answer.get("usage") or {}).get("prompt_tokens", 0)
    ends = any(part.get("finish_reason") for chunk in chunks for part in chunk.get("choices") or ())
    counts = {chunk["usage"].get("prompt_tokens") for chunk in chunks if chunk.get("usage")}
    ids = answer.get("prompt_token_ids") or [], choice.get("token_ids") or []
    return ChatAnswer(0, False, count, *ids, choice.get("finish_reason") == "stop", ends and counts <= {count}, day)


def chat_faults(original: Sequence[ChatAnswer], candidate: Sequence[ChatAnswer]) -> Iterator[Gap]:
    """What users of the candidate's chat endpoint would notice. `original` is empty if there is none."""
    pairs = [pair for pair in zip(original, candidate, strict=False) if not pair[0].refusal]
    both = [(theirs, ours) for theirs, ours in pairs if not ours.refusal and ours.day == theirs.day]
    if any(one.wants_parser for one in candidate):
        reason = "your chats have tools, and the server refuses those; name the model's parser"
        yield Gap(CHAT_ENDPOINT, f"{reason} (serving.tool_parser)", "faithful", "fail")
    elif status := next((ours.refusal for _, ours in pairs if ours.refusal), None):
        yield _fault(CHAT_ENDPOINT, f"it answers with status {status} to a chat that the original takes")
    if any(not (one.refusal or one.streams) for one in candidate):
        yield _fault(CHAT_ENDPOINT, "a streamed chat does not end as it should")
    short, long = (one.prompt_count for one in [*candidate, ChatAnswer(), ChatAnswer()][: len(PROBES)])
    if 0 < long <= short:
        yield _fault(TEMPLATE, "its chat template drops the user's question")
    elif any(a.prompt != b.prompt if a.prompt and b.prompt else a.prompt_count != b.prompt_count for a, b in both):
        yield OTHER_PROMPTS
    stops = {one.tokens[-1] for one in original if one.stopped and one.tokens}
    if any(stops & set(one.tokens[:-1]) for one in candidate):
        yield _fault(STOP_TOKEN, "it writes on past a stop token of the original's")


def _fault(name: str, reason: str) -> Gap:
    return Gap(name, reason, "faithful", "fail")
