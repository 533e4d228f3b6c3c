"""Stands in for `vllm serve` on a card: it logs how it was started, and answers with made-up tokens."""

import json
import os
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply("")

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        count = request["max_tokens"]
        if request.get("stream"):
            chunks = [{"choices": [{"text": "a"}]}] * count + [{"choices": [], "usage": {"completion_tokens": count}}]
            self.reply("".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n")
        else:
            positions = [None] + [{token: {"logprob": -1.0}} for token in request["prompt"][1:]]
            self.reply(json.dumps({"choices": [{"prompt_logprobs": positions}]}))

    def reply(self, text):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(text.encode())


names = ("QUANT_CONFIG", "VLLM_SCALE_ADJUSTMENT", "VLLM_WORKER_MULTIPROC_METHOD", "KILN_CPU_TARGET")
print(json.dumps({"arguments": sys.argv[1:], "env": {name: os.environ.get(name) for name in names}}), flush=True)
ThreadingHTTPServer(("127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1])), Handler).serve_forever()
