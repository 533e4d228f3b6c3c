"""An OpenAI-compatible server around a made-up language model, whose faults and missing features a test chooses."""

import json
import math
import random
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

VOCABULARY = 48
STANDARD = {"model", "prompt", "temperature", "max_tokens", "stream", "stop", "seed"}


@dataclass
class Behaviour:
    noise: float = 0  # added to every logit, as quantizing would
    long_noise: float = 0  # from `long_from` tokens of context on
    long_from: int = 256
    decode_noise: float = 0
    load_noise: float = 0  # while another request is in flight
    token_s: float = 0.004
    refuses: tuple = ()  # options; None for all that are not in STANDARD
    refusal: tuple = (400, "that is not supported")  # the status and the message with which it refuses them
    version: str | None = "0.35.0"  # of vLLM; None if it does not say
    cuts_streams: bool = False
    fails_after: float = math.inf  # streamed requests
    text: object = None  # a function from the prompt to the whole answer
    root: str | None = None
    key: str | None = None
    streamed: list = field(default_factory=list)  # the prompts
    options: set = field(default_factory=set)  # all that any request has had
    in_flight: list = field(default_factory=list)


@cache
def logprobs(previous, noise):
    true, blur = random.Random(previous), random.Random(-1 - previous)
    logits = [true.gauss(0, 3) + blur.gauss(0, 1) * noise for _ in range(VOCABULARY)]
    total = math.log(sum(map(math.exp, logits)))
    return tuple(logit - total for logit in logits)


@cache
def likeliest(table, count):
    return {token: table[token] for token in sorted(range(VOCABULARY), key=table.__getitem__)[::-1][:count]}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        how = self.server.behaviour
        if how.key and self.headers["Authorization"] != f"Bearer {how.key}":
            return self.reply({"error": "no key"}, 401)
        if self.path == "/version":
            return self.reply({"version": how.version}, 200 if how.version else 404)
        self.reply({"data": [{"id": "made-up", "root": how.root, "max_model_len": 2048}]})

    def do_POST(self):
        how, request = self.server.behaviour, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        how.options |= request.keys()
        if request.keys() - STANDARD if how.refuses is None else request.keys() & set(how.refuses):
            return self.reply({"error": how.refusal[1]}, how.refusal[0])
        if "messages" in request:
            return self.reply({"error": "this model has no chat template"}, 400)
        prompt = request["prompt"]
        prompt = (
            list(prompt.encode()) if isinstance(prompt, str) else prompt[0] if isinstance(prompt[0], list) else prompt
        )
        if request.get("stream"):
            return self.stream(request, prompt)
        if how.text:
            return self.reply({"choices": [{"index": 0, "text": how.text(prompt)}]})
        tokens, tables = list(prompt), []
        self.is_batched = bool(how.load_noise) and request["max_tokens"] > 1 and self.meets_another(how)
        for step in range(request["max_tokens"]):
            tables.append(self.table(tokens, len(tokens), decoding=step > 0))
            tokens.append(max(range(VOCABULARY), key=tables[-1].__getitem__))
        new = tokens[len(prompt) :]
        choice = {"index": 0, "text": "".join(f" {chr(97 + t % 26)}{'<b>' * (t // 26)}" for t in new)}
        choice |= {"token_ids": new} if request.get("return_token_ids") else {}
        if request.get("prompt_logprobs") or request.get("echo"):
            read = [self.table(prompt, at) for at in range(1, len(prompt))]
            top = request.get("prompt_logprobs") or request.get("logprobs", 1)
            offered = [
                likeliest(table, top) | {t: table[t % VOCABULARY]} for t, table in zip(prompt[1:], read, strict=True)
            ]
            offered = [
                {t: p for t, p in one.items() if t == own or t != own % VOCABULARY}
                for one, own in zip(offered, prompt[1:], strict=True)
            ]
        if request.get("prompt_logprobs"):
            choice["prompt_logprobs"] = [None, *({t: {"logprob": p} for t, p in one.items()} for one in offered)]
        elif request.get("logprobs"):
            steps = [likeliest(table, request["logprobs"]) for table in tables]
            steps, shown = (offered + steps, tokens[1:]) if request.get("echo") else (steps, new)
            first = [None] * bool(request.get("echo"))
            choice["logprobs"] = {
                "token_logprobs": first + [one[t] for one, t in zip(steps, shown, strict=True)],
                "top_logprobs": first + [{f"token_id:{t}": p for t, p in one.items()} for one in steps],
            }
        self.reply({"choices": [choice]})

    def meets_another(self, how):
        how.in_flight.append(self)
        found = len(how.in_flight) > 1
        time.sleep(0.03)
        found |= len(how.in_flight) > 1
        how.in_flight.remove(self)
        return found

    def table(self, tokens, at, decoding=False):
        how = self.server.behaviour
        noise = how.noise + how.long_noise * (at >= how.long_from) + how.decode_noise * decoding
        noise += how.load_noise * self.is_batched
        return logprobs(tokens[at - 1] % VOCABULARY + VOCABULARY * (at % 7), noise)

    def stream(self, request, prompt):
        how, count = self.server.behaviour, request["max_tokens"]
        how.streamed.append(prompt)
        if len(how.streamed) > how.fails_after:
            return self.reply({"error": "out of memory"}, 503)
        self.send_response(200)
        self.end_headers()
        start = time.perf_counter()
        for index in range(count // 2 if how.cuts_streams and count > 1 else count):
            time.sleep(max(0, start + (index + 1) * how.token_s - time.perf_counter()))
            self.event({"choices": [{"text": "a", "finish_reason": "length" if index == count - 1 else None}]})
        if request.get("stream_options") and not how.cuts_streams:
            self.event({"choices": [], "usage": {"completion_tokens": count}})
        self.wfile.write(b"data: [DONE]\n\n")

    def event(self, chunk):
        self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())

    def reply(self, body, status=200):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


def make_server(behaviour, port=0):
    server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
    server.behaviour = behaviour
    return server


@contextmanager
def serving(behaviour):
    """Yields the address."""
    with make_server(behaviour) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
