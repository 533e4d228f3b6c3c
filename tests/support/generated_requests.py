"""Seeded random requests of each API that vLLM serves, and chat templates that print all that reaches them."""

import json

_OPTIONS = (
    "{% for tool in tools or [] %}<tool>{{ tool | tojson }}{% endfor %}"
    "{% for document in documents or [] %}<doc>{{ document | tojson }}{% endfor %}"
    "[{{ reasoning_effort }}|{{ enable_thinking }}|{{ style }}]"
)
_TURN = (
    "<|{{ message.role }}|{{ message.name }}|{{ message.tool_call_id }}|{{ message.reasoning }}"
    "|{{ message.reasoning_content }}|{{ message.tool_calls | tojson if message.tool_calls }}>"
)
_END = "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
TEMPLATES = {
    "strings": _OPTIONS + "{% for message in messages %}" + _TURN + "{{ message.content }}" + _END,
    "parts": (
        "{% macro show(value) %}{% if value is string %}text:{{ value }}{% else %}"
        "{% for part in value %}({{ part.text }}){% endfor %}{% endif %}{% endmacro %}"
        "{% if reasoning_effort == 'none' %}{{ raise_exception('It always thinks') }}{% endif %}"
        "{{ bos_token }}" + _OPTIONS + "{% set turns = messages[0:] %}{% for message in turns %}"
        "{% if message.role == 'system' and not loop.first %}{{ raise_exception('Only at the start') }}{% endif %}"
        + _TURN
        + "{{ show(message['content']) }}"
        + _END
    ),
}
WORDS = ["tide", " Ebbe ", "潮", "e\u0301", "🙂", "\r\n", "<s>", '"', "{}", "7"]


def text(random):
    return "".join(random.choices(WORDS, k=random.randint(1, 3))) + "."


def sometimes(random, **fields):
    return {key: value for key, value in fields.items() if random.random() < 0.3}


def content(random, kind="text"):
    parts = [
        {"type": kind, "text": random.choice([text(random), text(random), ""])} for _ in range(random.randint(0, 2))
    ]
    return random.choice([text(random), [{"type": kind, "text": text(random)}, *parts]])


def schema(random):
    return {"properties": {"q": {"type": "string", "default": None}}} | sometimes(random, type="object", required=["q"])


def function(random, key="parameters"):
    optional = sometimes(random, strict=True, description=text(random), defer_loading=False)
    return {key: schema(random)} | optional | {"name": "find"}


def arguments(random):
    return random.choice([json.dumps({"q": text(random), "none": None}), "{}", "", '{"cut', "[1]"])


def chat_completion(random):
    def turn():
        role = random.choice(["user", "user", "assistant", "assistant", "tool", "developer", "system"])
        said = {"role": role, "content": content(random)} | sometimes(random, name="guest")
        if role == "assistant":
            call = {"type": "function", "id": "c1", "function": {"name": "find", "arguments": arguments(random)}}
            said |= sometimes(random, reasoning=text(random), reasoning_content=text(random), refusal="No.")
            said |= sometimes(random, tool_calls=[call], content=None)
        return said | ({"tool_call_id": "c1"} if role == "tool" else {})

    system = {"role": "system", "content": random.choice(["x-anthropic-billing-header: 1\n", ""]) + text(random)}
    messages = [*[system] * random.randint(0, 1), {"role": "user", "content": content(random)}]
    messages += [turn() for _ in range(random.randint(0, 3))]
    request = sometimes(
        random,
        tools=[{"function": function(random), "type": "function"}, {"type": "function", "function": {"name": "stop"}}],
        documents=[{"title": "One", "text": text(random)}],
        reasoning_effort=random.choice(["none", "low", "high"]),
        chat_template_kwargs=sometimes(random, enable_thinking=False, style=random.choice(["brief", "auto", None])),
        add_generation_prompt=False,
        add_special_tokens=True,
        truncate_prompt_tokens=random.choice([20, 500]),
        truncation_side="right",
    )
    if random.random() < 0.15:
        messages.append({"role": "assistant", "content": "It begins"})
        request |= {"continue_final_message": True, "add_generation_prompt": False}
    return request | {"messages": messages, "max_tokens": 1}


def completion(random):
    prompt = random.choice([" " + text(random) + " ", [random.randrange(258) for _ in range(9)]])
    return {"prompt": prompt, "max_tokens": 1} | sometimes(random, add_special_tokens=False, truncate_prompt_tokens=4)


def response(random):
    def item():
        said = [{"type": "output_text", "text": text(random)} for _ in range(random.randint(1, 2))]
        thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": text(random)}]}
        return random.choice(
            [
                {"role": random.choice(["user", "developer"]), "content": content(random, "input_text")},
                {"role": "assistant", "content": text(random)},
                {"type": "message", "role": "assistant", "content": said} | sometimes(random, status="incomplete"),
                thought | sometimes(random, content=[{"type": "reasoning_text", "text": text(random)}]),
                {"type": "function_call", "call_id": "c1", "name": "find", "arguments": arguments(random)},
                {"type": "function_call_output", "call_id": "c1", "output": text(random)},
                {"type": "custom_tool_call", "call_id": "c2", "name": "note", "input": text(random)},
                {"type": "custom_tool_call_output", "call_id": "c2", "output": text(random)},
            ]
        )

    items = [{"role": "user", "content": text(random)}, *(item() for _ in range(random.randint(0, 4)))]
    tools = [function(random) | {"type": "function"}, {"type": "custom", "name": "note"}]
    tools += [{"type": "namespace", "name": "web", "description": "More", "tools": tools[:1]}]
    return {"input": random.choice([text(random), items, items]), "max_output_tokens": 1} | sometimes(
        random,
        instructions=text(random),
        tools=tools[: random.randint(1, 3)],
        reasoning={"effort": random.choice(["none", "low"])},
        text={"format": {"type": "text"}},
        chat_template_kwargs={"style": "brief"},
    )


def message(random):
    def turn():
        role = random.choice(["user", "assistant", "system"])
        blocks = [{"type": "text", "text": text(random)} for _ in range(2)]
        if role == "user":
            blocks += [{"type": "tool_result", "tool_use_id": "c1", "content": content(random)}] * 2
        if role == "assistant":
            blocks += [{"type": "tool_use", "id": "c1", "name": "find", "input": {"q": text(random)}}]
            blocks += [{"type": "thinking", "thinking": text(random), "signature": "s"}] * 2
        return {"role": role, "content": random.choice([text(random), random.sample(blocks, random.randint(1, 2))])}

    billing = {"type": "text", "text": "x-anthropic-billing-header: 1"}
    messages = [{"role": "user", "content": content(random)}, *(turn() for _ in range(random.randint(0, 4)))]
    return {"messages": messages, "max_tokens": 1} | sometimes(
        random,
        system=random.choice([f" {text(random)} ", [billing, *({"type": "text", "text": text(random)} for _ in "ab")]]),
        tools=[function(random, "input_schema")],
        thinking={"type": random.choice(["disabled", "adaptive"])},
        output_config={"effort": "high"},
    )


APIS = {"chat/completions": chat_completion, "completions": completion, "responses": response, "messages": message}
