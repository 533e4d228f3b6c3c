"""Score the replies to chats with images. Token ids cannot carry an image, so these go to the chat endpoint."""

from collections.abc import Sequence
from dataclasses import replace

from kiln.core.data.samples import PicturedChat
from kiln.core.evaluation.client import Completions, RequestError
from kiln.core.evaluation.gaps import Gap
from kiln.core.evaluation.quality import Scores, read_positions
from kiln.core.progress import Progress, no_progress

TURN_END_TOKENS = 4
NOT_JUDGED = "Vision was not judged: no held-out chat has an image. The tower itself is unchanged."
UNSCORED = Gap(
    "chats with images",
    "your chats have images, but fewer than two of those fit the served limit and were scored by both servers; raise "
    "--max-model-len, or see the servers' logs",
    "faithful",
)


def write_pictured(
    server: Completions, chats: Sequence[PicturedChat], max_tokens: int, progress: Progress = no_progress
) -> list[tuple[str, int]]:
    """A reply to each, sampled from the model's own distribution, and its tokens. Empty where the server refuses."""
    replies = []
    for seed, chat in enumerate(chats):
        progress(seed, len(chats), "replies to images written")
        try:
            answer = server.chat(chat.request, max_tokens=max_tokens, seed=seed, temperature=1, top_p=1)
        except RequestError as error:
            if not error.is_refusal:
                raise
            replies.append(("", 0))
            continue
        choice = answer["choices"][0]
        count = answer["usage"]["completion_tokens"] - (choice.get("finish_reason") == "stop")
        texts = (choice["message"].get(key) for key in ("content", "reasoning"))  # it may not be done thinking
        replies.append((next(filter(None, texts), "").strip(), count))
    return replies


def with_replies(chats: Sequence[PicturedChat], written: Sequence[tuple[str, int]]) -> list[PicturedChat]:
    """`written` are for those that lack one."""
    unanswered = zip((chat for chat in chats if not chat.reply), written, strict=True)
    answered = [replace(chat, reply=reply, reply_tokens=count) for chat, (reply, count) in unanswered]
    return [chat for chat in (*chats, *answered) if chat.reply]


def score_pictured(
    server: Completions, chats: Sequence[PicturedChat], top: int, progress: Progress = no_progress
) -> Scores | None:
    """Each finished chat is sent as a prompt, whose end is the reply. None if fewer than two were scored."""
    if len(chats) < 2 or not server.optional(prompt_logprobs=top):
        return None
    scores, options = Scores([], [], top=top), {"add_generation_prompt": False}
    for done, chat in enumerate(chats):
        progress(done, len(chats), "replies to images scored")
        messages = [*chat.request["messages"], {"role": "assistant", "content": chat.reply}]
        try:
            answer = server.chat(
                chat.request | options | {"messages": messages},
                max_tokens=1,
                prompt_logprobs=top,
                return_token_ids=True,
            )
        except RequestError as error:
            if not error.is_refusal:
                raise
            continue
        # With the token before them. A template may end the turn after the reply, or leave its reasoning out.
        tokens = answer.get("prompt_token_ids") or []
        last = slice(-min(chat.reply_tokens + TURN_END_TOKENS, max(len(tokens) - chat.prompt_tokens, 1)) - 1, None)
        listed = {"prompt_logprobs": (answer.get("prompt_logprobs") or [])[last]}
        if positions := read_positions(listed, tokens[last]):
            scores.add(positions)
    return scores if len(scores.lengths) > 1 else None
