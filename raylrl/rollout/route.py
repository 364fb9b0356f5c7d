"""How a rollout reaches the pools."""

from collections.abc import Awaitable, Callable
from typing import Any

# Calls a method of one of a pool's replicas: (model or SANDBOX, method, arguments, load).
Route = Callable[[str, str, tuple[Any, ...], int], Awaitable[Any]]
