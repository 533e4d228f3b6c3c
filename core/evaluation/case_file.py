"""Read the user's own tests from a file, in any form that data files may take."""

import json
from contextlib import suppress
from typing import Any

import regex
from jsonschema import Draft202012Validator, SchemaError
from jsonschema.validators import validator_for

from kiln.core.data.cells import is_empty, parse_nested, plain_name, tidy
from kiln.core.data.chats import Chat, RowError
from kiln.core.data.formats.files import DataFile
from kiln.core.data.formats.readers import read_records
from kiln.core.data.replies import chat_request
from kiln.core.data.rows import ENVELOPES, read_rows
from kiln.core.data.sources import resolve_source
from kiln.core.errors import InputError
from kiln.core.evaluation.cases import Case

MAX_CASES = 10_000
NAME_CHARACTERS = 80
DEMANDS = ("equals", "expected", "contains", "matches", "schema", "tool", "arguments")
_CHAT = ("messages", "conversations", "conversation", "question", "text", "prompt", "system", "systemprompt", "tools")
_COLUMNS = {
    *_CHAT,
    *ENVELOPES,
    *DEMANDS,
    "chattemplatekwargs",
    "documents",
    "reasoningeffort",
    "name",
    "id",
    "required",
    "note",
    "",
}
_ANSWERS = {"true": True, "yes": True, "1": True, "1.0": True, "false": False, "no": False, "0": False, "0.0": False}


def read_cases(source: str) -> tuple[Case, ...]:
    cases: list[Case] = []
    for name, path in resolve_source(source).files().items():
        for place, record in read_records(DataFile(path, name, every_column=True)):
            try:
                cases += filter(None, [_read_case(record, len(cases) + 1)])
            except RowError as error:
                raise error.at(place) from None
            if len(cases) > MAX_CASES:
                raise InputError(f"{source} has more than {MAX_CASES:,} cases. Give fewer.")
    if not cases:
        raise InputError(f"{source} has no cases. Check that it is the right file.")
    return tuple(cases)


def _read_case(record: Any, number: int) -> Case | None:
    if not isinstance(record, dict):
        raise RowError("a case has named columns, such as prompt and contains. Save it as JSON Lines or CSV.")
    filled = {plain_name(key): value for key, value in record.items() if not is_empty(value)}
    if not filled:
        return None
    if unknown := sorted(filled.keys() - _COLUMNS):  # a mistyped demand would otherwise go unchecked
        raise RowError(
            f"a column is not known. Use messages or prompt, tools, name, required, note, and {', '.join(DEMANDS)}.",
            quote=unknown[0],
        )
    if len(rows := read_rows(record)) != 1:
        raise RowError("a case needs one chat. Give it messages, or a prompt.")
    chat = rows[0]
    if isinstance(chat, str):
        (chat,) = read_rows(filled | {"prompt": None, "text": None, "messages": [{"role": "user", "content": chat}]})
    if not isinstance(chat, Chat):
        raise RowError("a case needs one chat. Give it messages, or a prompt as text.")
    if chat.messages[-1]["role"] == "assistant":
        raise RowError("the chat ends with a reply. End it with the user's turn, and put the reply under equals.")
    if not filled.keys() & set(DEMANDS):
        raise RowError("the case demands nothing of the reply. Give equals, contains, matches, schema or tool.")
    if (required := _ANSWERS.get(str(filled.get("required", False)).strip().lower())) is None:
        raise RowError("'required' is neither true nor false. Make it one of them.")
    equals = filled.get("equals", filled.get("expected"))
    return Case(
        _text(filled.get("name", filled.get("id", f"case {number}")))[:NAME_CHARACTERS],
        chat_request(chat),
        required,
        equals=None if equals is None else _text(equals),
        contains=_texts(filled.get("contains", [])),
        matches=_pattern(filled["matches"]) if "matches" in filled else None,
        schema=_schema(filled["schema"]) if "schema" in filled else None,
        tool=_tool(filled, chat),
        arguments=_object(filled.get("arguments", {}), "arguments"),
    )


def _text(value: Any) -> str:
    """A number counts as its digits. pandas makes 4.0 of 4, in a column with gaps."""
    if isinstance(value, list | dict):
        raise RowError("a text was expected, and a list or an object was found. Make it text, or use schema.")
    return tidy(str(int(value) if isinstance(value, float) and value.is_integer() else value))


def _texts(value: Any) -> tuple[str, ...]:
    with suppress(RowError):
        if isinstance(value, str) and value.lstrip().startswith(('["', "['")):  # a list in a table's cell
            value = parse_nested(value, "contains")
    texts = tuple(map(_text, value if isinstance(value, list) else [value]))
    if not all(texts):
        raise RowError("'contains' lists an empty text, which every reply has. Remove it.")
    return texts


def _pattern(value: Any) -> str:
    try:
        return str(regex.compile(_text(value)).pattern)
    except (regex.error, RecursionError) as error:
        raise RowError("'matches' is not a regular expression. Correct it.", quote=str(error)) from None


def _object(value: Any, column: str) -> dict[str, Any]:
    if not isinstance(found := parse_nested(value, column), dict):
        raise RowError(f"'{column}' is not a JSON object. Write it as one.")
    return dict(json.loads(json.dumps(found, default=str)))


def _schema(value: Any) -> dict[str, Any]:
    schema = _object(value, "schema")
    try:
        validator_for(schema, Draft202012Validator).check_schema(schema)
    except (SchemaError, TypeError, AttributeError) as error:
        raise RowError("'schema' is not a JSON schema. Correct it.", quote=str(error).partition("\n")[0]) from None
    if regex.search(r'"\$(dynamicR|r)ef": "[^#]', json.dumps(schema)):
        raise RowError("'schema' refers to another document, which Kiln does not fetch. Put that under $defs.")
    return schema


def _tool(filled: dict[str, Any], chat: Chat) -> str | None:
    if "tool" not in filled:
        if "arguments" in filled:
            raise RowError("'arguments' needs the name of the tool. Give tool.")
        return None
    offered = [(tool.get("function") or {}).get("name") for tool in chat.tools or () if isinstance(tool, dict)]
    if (name := _text(filled["tool"])) not in offered:
        raise RowError("the tool that must be called is not among the case's tools. Add it there.", quote=name)
    return name
