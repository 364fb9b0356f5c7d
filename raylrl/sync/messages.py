"""What the driver sends to the learner and to the engines on behalf of a transport (one way to move weights)."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from raylrl.sync.layout import WeightLayout


@dataclass(frozen=True)
class Delivery:
    """Tells an engine how one version of the weights reaches it."""

    transport_name: str
    layout: WeightLayout
    weights_handle: Any = None
    """Whatever the receiving side needs to find the weights, such as references to Ray objects."""


@dataclass(frozen=True)
class TransportCall:
    """A call of one of a transport's methods, on its way from the driver to the processes that are to run it.

    Arguments and results on the receiving side must be plain numbers, strings, lists and dictionaries, as vLLM passes
    nothing else to its processes. A tuple arrives there as a list.
    """

    transport_name: str
    method: str
    arguments: tuple[Any, ...] = ()
    keywords: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def from_method(method: Any, *arguments: Any, **keywords: Any) -> TransportCall:
        """Returns the call of `method`, which is a bound method of a transport."""
        return TransportCall(method.__self__.name, method.__name__, arguments, keywords)
