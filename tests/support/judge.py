"""A scripted OpenAI-compatible server on loopback."""

import json
import re
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from raylrl.actors.remote.model import RemoteModel
from tests.support.local import job_of


def verdict(format_score=1.0, content_score=1.0):
    scores = f"<format_score>{format_score}</format_score>\n<content_score>{content_score}</content_score>"
    return f"<think>ok</think>\n{scores}"


def sections_of(request):
    """The quoted material in a request's last user message."""
    content = [message["content"] for message in request["messages"] if message["role"] == "user"][-1]
    return dict(re.findall(r"^<(\w+)>\n(.*?)\n</\1>$", content, re.DOTALL | re.MULTILINE))


def longer_wins(request):
    sections = sections_of(request)
    return r"\boxed{A}" if len(sections["reply_A"]) > len(sections["reply_B"]) else r"\boxed{B}"


async def remote(url, *words, key=None):
    model = RemoteModel("judge", job_of(f"models.judge.url={url}", *words).settings, key)
    await model.start()
    return model


@dataclass
class Answer:
    text: str | None = ""
    status: int = 200
    finish_reason: str = "stop"
    headers: dict = field(default_factory=dict)
    delay_s: float = 0
    trickle_s: float = 0
    body: str | None = None
    refusal: str | None = None
    code: str | None = None


class ScriptedJudge(ThreadingHTTPServer):
    """`script` takes a request's JSON, and returns text or an Answer. With `has_n`, it is called for each choice."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.script = lambda request: verdict()
        self.listing_status = 200
        self.models = ["scripted"]
        self.owner, self.has_n = "someone", False
        self.requests = []
        self.keys = []
        self.times = []
        self.seen = []
        self.active = self.most_active = 0
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        listing = [{"id": name, "owned_by": self.server.owner} for name in self.server.models]
        self.reply(self.server.listing_status, json.dumps({"data": listing}), {})

    def do_POST(self):
        server = self.server
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.requests.append(request)
            server.keys.append(self.headers["Authorization"])
            server.times.append(time.monotonic())
            server.active += 1
            server.most_active = max(server.most_active, server.active)
            scripted = [server.script(request) for _ in range(request.get("n", 1) if server.has_n else 1)]
        answers = [reply if isinstance(reply, Answer) else Answer(reply) for reply in scripted]
        answer = answers[0]
        time.sleep(answer.delay_s)
        with server.lock:
            server.active -= 1
        choices = [
            {"message": {"content": choice.text, "refusal": choice.refusal}, "finish_reason": choice.finish_reason}
            for choice in answers
        ]
        body = {"choices": choices, "usage": {"prompt_tokens": 10, "completion_tokens": 3 * len(choices)}}
        body = body if answer.status == 200 else {"error": {"message": answer.text, "code": answer.code}}
        self.reply(answer.status, answer.body or json.dumps(body), answer.headers, answer.trickle_s)

    def reply(self, status, body, headers, trickle_s=0):
        self.server.seen.append((self.path, dict(self.headers)))
        with suppress(ConnectionError):  # The client may have timed out.
            self.send_response(status)
            for name, value in {"Content-Type": "application/json", "Content-Length": len(body), **headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            pieces = list(body) if trickle_s else [body]
            for piece in pieces:
                self.wfile.write(piece.encode())
                time.sleep(trickle_s)

    def log_message(self, *arguments):
        pass
