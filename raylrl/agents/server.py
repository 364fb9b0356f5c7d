"""A rollout worker's one HTTP server, on loopback. A request's key names the endpoint that answers it.

It has a thread of its own, so that it can tell an agent which blocks the worker's loop, where both would wait for good.
"""

import asyncio
import functools
import secrets
import socket
import threading
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from aiohttp import web

from raylrl.agents.protocol import ChatRequest, Json, Refusal, as_events

BLOCKED_AFTER_S = 60
MAX_BODY_BYTES = 64 * 2**20
BLOCKED = (
    "This call blocks the event loop that must answer it. Use the async client, or run the agent with "
    "`await asyncio.to_thread(agent, ...)`."
)


@dataclass(frozen=True)
class Session:
    model: str
    complete: Callable[[ChatRequest], Awaitable[Json]]
    loop: asyncio.AbstractEventLoop


class Server:
    def __init__(self) -> None:
        self._sessions: dict[str, Session] = {}
        listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
        self.base_url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        threading.Thread(target=asyncio.run, args=[self._serve(listener)], name="endpoints", daemon=True).start()

    def admit(self, session: Session) -> str:
        """Returns its key."""
        self._sessions[key := f"sk-{secrets.token_hex(24)}"] = session
        return key

    def revoke(self, key: str) -> None:
        del self._sessions[key]

    async def _serve(self, listener: socket.socket) -> None:
        application = web.Application(client_max_size=MAX_BODY_BYTES)
        application.router.add_route("*", "/{path:.*}", self._handle)
        # A call that its client has given up on is not trained on.
        await (runner := web.AppRunner(application, access_log=None, handler_cancellation=True)).setup()
        await web.SockSite(runner, listener, backlog=4096).start()
        await asyncio.Event().wait()

    async def _handle(self, request: web.Request) -> web.Response:
        try:
            return await self._respond(request)
        except Refusal as refusal:
            return web.json_response(refusal.body, status=refusal.status, headers={"x-should-retry": "false"})

    async def _respond(self, request: web.Request) -> web.Response:
        session = self._sessions.get(request.headers.get("Authorization", "").removeprefix("Bearer "))
        if session is None:
            raise Refusal("This needs the api_key of an endpoint that is open.", 401, "invalid_api_key")
        if (request.method, request.path) == ("GET", "/v1/models"):
            model = {"id": session.model, "object": "model", "created": 0, "owned_by": "raylrl"}
            return web.json_response({"object": "list", "data": [model]})
        if (request.method, request.path) != ("POST", "/v1/chat/completions"):
            raise Refusal("This serves POST /v1/chat/completions. Set the agent to use chat completions.", 404)
        asked = ChatRequest.read(await request.read())
        answer = await _on_its_loop(session, asked)
        if asked.stream:
            return web.Response(text=as_events(answer, asked), content_type="text/event-stream")
        return web.json_response(answer)


async def _on_its_loop(session: Session, asked: ChatRequest) -> Json:
    async def complete() -> Json:
        return await session.complete(asked)

    try:
        is_free = asyncio.run_coroutine_threadsafe(asyncio.sleep(0), session.loop)
        await asyncio.wait_for(asyncio.wrap_future(is_free), BLOCKED_AFTER_S)
    except TimeoutError:
        raise Refusal(BLOCKED) from None
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(complete(), session.loop))


@functools.cache
def the_server() -> Server:
    return Server()
