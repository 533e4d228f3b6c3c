"""Which call a log's record is of: LiteLLM's, Langfuse's, a batch file's or a proxy's."""

import re

from kiln.core.data.cells import nested_or_text
from kiln.core.data.fields import Fields

ADDRESS_COLUMNS = ("url", "endpoint", "path", "route")
EMBEDDING_FIELDS = ("encodingformat", "dimensions")
MARK_COLUMNS = (*ADDRESS_COLUMNS, *EMBEDDING_FIELDS, "calltype", "type", "model", "providedmodelname", "customid")
ASKING_COLUMNS = ("instruction", "instructions", "question")
SAMPLING_FIELDS = ("maxtokens", "maxoutputtokens", "temperature", "stream", "usage", "status")
API_PATH = re.compile(r"(?:^|\s|/v\d\w*(?=/)|/deployments/[^/]+(?=/))(/[\w/-]*)(?:$|[\s?])")
GENERATION = re.compile(r"completion|responses$|messages$")
OTHER_API = re.compile(
    r"embed|rerank|moderation|transcription|speech|image_|tokenize|count_tokens|/(score|classify|pooling)$|(^|/v\d)/(images|audio)/"
)
OBSERVATIONS = ("SPAN", "EVENT", "EMBEDDING", "TOOL", "RETRIEVER", "CHAIN", "AGENT", "EVALUATOR", "GUARDRAIL")
EMBEDDING_MODEL = re.compile(r"embed(?!ded)|rerank|moderation|minilm|\b(bge|e5|gte)\b", re.IGNORECASE)


def api_of(fields: Fields | None) -> str:
    """The path or LiteLLM's call type, or "" if the record is no log's. Web pages have a `url` too, beside a text."""
    if fields is None or (fields.outer is None and isinstance(fields.peek("text"), str)):
        return ""
    if call_type := fields.peek("calltype"):
        return str(call_type)
    for name in ADDRESS_COLUMNS:
        if path := API_PATH.search(str(fields.peek(name))):
            return path[1].rstrip("/")
    return api_of(fields.outer)


def is_request(fields: Fields) -> bool:
    """Whether its text was sent to a server, and so must stay exactly as it is."""
    # A training set may name the model that wrote its answers.
    is_pair = any(isinstance(nested_or_text(fields.peek(name)), str) for name in ("response", "output", "completion"))
    names_model = "model" in fields.filled and not (is_pair and fields.filled.isdisjoint(SAMPLING_FIELDS))
    return bool(fields.outer or names_model or fields.peek("type") == "GENERATION" or api_of(fields))


def is_other_call(fields: Fields) -> bool:
    """Whether it is of a call in which no model writes text."""
    if fields.filled.isdisjoint(MARK_COLUMNS) or not fields.filled.isdisjoint(ASKING_COLUMNS):
        return False
    if OTHER_API.search(api := api_of(fields)) or GENERATION.search(api):
        return not GENERATION.search(api)
    if "input" not in fields.keys:
        return "customid" in fields.filled and "response" in fields.keys and len(fields.keys) <= 4  # a batch's output
    model = str(fields.peek("model") or fields.peek("providedmodelname"))
    embeds = EMBEDDING_MODEL.search(model) or not fields.filled.isdisjoint(EMBEDDING_FIELDS)
    return bool(embeds or fields.peek("type") in OBSERVATIONS)
