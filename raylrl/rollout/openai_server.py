"""The HTTP server through which a user's agents reach their endpoints. Each rollout worker has one, on loopback.

An endpoint (`endpoint.py`) answers one run of the user's agent on one row. While it is open, it has a session here and
an API key. A request's key then says which endpoint answers it. `openai_api.py` has the forms of requests and
responses.
"""

import asyncio
import functools
import secrets
import socket
import threading
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from aiohttp import web

from raylrl.rollout.openai_api import ApiError, ChatRequest, JsonObject, as_event_stream

BLOCKED_AFTER_S = 60  # If the worker's event loop does nothing for this long, the agent is taken to be blocking it.
MAX_BODY_BYTES = 64 * 2**20
MAX_WAITING_CONNECTIONS = 4096
ANY_FREE_PORT = 0


@dataclass(frozen=True)
class EndpointSession:
    """What the server knows of one open endpoint."""

    model: str
    complete: Callable[[ChatRequest], Awaitable[JsonObject]]
    """Returns the body of the response to a request, or raises `ApiError`."""
    loop: asyncio.AbstractEventLoop
    """The worker's event loop, on which `complete` must run."""


class Server:
    """Serves in a thread of its own, so that it can refuse an agent which blocks the worker's event loop.

    An agent blocks that loop if it calls a synchronous client from async code. The answer is sampled on that same
    loop, so without the refusal the call would hang for ever.
    """

    def __init__(self) -> None:
        self._session_by_key: dict[str, EndpointSession] = {}
        listener = socket.create_server(("127.0.0.1", ANY_FREE_PORT), backlog=MAX_WAITING_CONNECTIONS)
        _, port = listener.getsockname()
        self.base_url = f"http://127.0.0.1:{port}/v1"
        threading.Thread(target=asyncio.run, args=[self._serve(listener)], name="endpoints", daemon=True).start()

    def register(self, session: EndpointSession) -> str:
        """Starts to serve the session, and returns its new API key."""
        key = f"sk-{secrets.token_hex(24)}"
        self._session_by_key[key] = session
        return key

    def revoke(self, key: str) -> None:
        """Stops serving the session with this API key."""
        del self._session_by_key[key]

    async def _serve(self, listener: socket.socket) -> None:
        application = web.Application(client_max_size=MAX_BODY_BYTES)
        application.router.add_route("*", "/{path:.*}", self._handle)
        # A call is cancelled if its client gives up on it, so that it is not trained on.
        runner = web.AppRunner(application, access_log=None, handler_cancellation=True)
        await runner.setup()
        await web.SockSite(runner, listener, backlog=MAX_WAITING_CONNECTIONS).start()
        await asyncio.Event().wait()  # Nothing sets this event, so the server lasts as long as the process.

    async def _handle(self, request: web.Request) -> web.Response:
        try:
            return await self._respond(request)
        except ApiError as error:
            # The header keeps OpenAI's client from sending the request again.
            return web.json_response(error.body, status=error.status, headers={"x-should-retry": "false"})

    async def _respond(self, request: web.Request) -> web.Response:
        key = request.headers.get("Authorization", "").removeprefix("Bearer ")
        session = self._session_by_key.get(key)
        if session is None:
            raise ApiError("This needs the api_key of an endpoint that is open.", status=401, code="invalid_api_key")
        route = (request.method, request.path)
        if route == ("GET", "/v1/models"):
            model = {"id": session.model, "object": "model", "created": 0, "owned_by": "raylrl"}
            return web.json_response({"object": "list", "data": [model]})
        if route != ("POST", "/v1/chat/completions"):
            raise ApiError("This serves POST /v1/chat/completions. Set the agent to use chat completions.", status=404)

        chat_request = ChatRequest.read(await request.read())
        await _refuse_if_blocked(session.loop)
        body = await _complete_on_loop_of_worker(session, chat_request)
        if chat_request.stream:
            return web.Response(text=as_event_stream(body, chat_request), content_type="text/event-stream")
        return web.json_response(body)


async def _refuse_if_blocked(loop: asyncio.AbstractEventLoop) -> None:
    """Raises `ApiError` unless the loop, which belongs to another thread, runs an empty task in time."""
    try:
        empty_task = asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop)
        await asyncio.wait_for(asyncio.wrap_future(empty_task), BLOCKED_AFTER_S)
    except TimeoutError:
        raise ApiError(
            "This call blocks the event loop that must answer it. Use the async client, or run the agent with "
            "`await asyncio.to_thread(agent, ...)`."
        ) from None


async def _complete_on_loop_of_worker(session: EndpointSession, chat_request: ChatRequest) -> JsonObject:
    """From the server's thread, has the endpoint answer on the worker's event loop. Returns the response's body."""

    async def complete() -> JsonObject:  # `run_coroutine_threadsafe` takes a coroutine, and no other awaitable.
        return await session.complete(chat_request)

    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(complete(), session.loop))


@functools.cache
def shared_server() -> Server:
    """Returns this process's server, which starts on the first call."""
    return Server()
