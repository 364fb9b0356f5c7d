"""A scripted OpenAI-compatible server on loopback."""

import json
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def verdict(format_score=1.0, content_score=1.0):
    scores = f"<format_score>{format_score}</format_score>\n<content_score>{content_score}</content_score>"
    return f"<think>ok</think>\n{scores}"


@dataclass
class Answer:
    text: str | None = ""
    status: int = 200
    finish_reason: str = "stop"
    headers: dict = field(default_factory=dict)
    delay_s: float = 0
    body: str | None = None


class ScriptedJudge(ThreadingHTTPServer):
    """`script` takes a request's JSON, and returns text or an Answer."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.script = lambda request: verdict()
        self.listing_status = 200
        self.models = ["scripted"]
        self.requests, self.keys, self.times = [], [], []
        self.active = self.most_active = 0
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(self.server.listing_status, json.dumps({"data": [{"id": name} for name in self.server.models]}), {})

    def do_POST(self):
        server, request = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.requests.append(request)
            server.keys.append(self.headers["Authorization"])
            server.times.append(time.monotonic())
            server.active += 1
            server.most_active = max(server.most_active, server.active)
            answer = server.script(request)
        answer = answer if isinstance(answer, Answer) else Answer(answer)
        time.sleep(answer.delay_s)
        with server.lock:
            server.active -= 1
        choice = {"message": {"role": "assistant", "content": answer.text}, "finish_reason": answer.finish_reason}
        body = {"choices": [choice]} if answer.status == 200 else {"error": {"message": answer.text}}
        self.reply(answer.status, answer.body or json.dumps(body), answer.headers)

    def reply(self, status, body, headers):
        with suppress(ConnectionError):  # The client may have timed out.
            self.send_response(status)
            for name, value in {"Content-Type": "application/json", "Content-Length": len(body), **headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body.encode())

    def log_message(self, *arguments):
        pass
