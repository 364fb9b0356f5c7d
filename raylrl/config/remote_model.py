"""The settings under `models.NAME` of a remote model: one that an OpenAI-compatible server serves at its `url`.

Giving one of these settings to a model without a `url` is an error, unless the setting is marked `WARN_IF_UNUSED`.
*Rollout workers* are the Ray actors that call the model.
"""

from typing import Annotated, Any, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from raylrl.config.section import Section
from raylrl.config.traits import Trait


class RemoteModelSettings(Section):
    api_key_env: Annotated[str | None, Trait.RESUME_MAY_CHANGE] = None
    """The name of the environment variable that holds the API key for the server at the model's url."""
    concurrency: Annotated[PositiveInt, Trait.RESUME_MAY_CHANGE, Trait.WARN_IF_UNUSED] = 32
    """The most requests in flight at once to the server at the model's url, over all rollout workers."""
    requests_per_minute: Annotated[PositiveFloat | None, Trait.RESUME_MAY_CHANGE] = None
    """The most requests a minute, retries included, to the server at the model's url. They are spaced evenly."""
    tokens_per_minute: Annotated[PositiveFloat | None, Trait.RESUME_MAY_CHANGE] = None
    """The most tokens a minute to ask of the server at the model's url, counting each request's prompt and its
    max_tokens."""
    structured_output: Annotated[Literal["auto", "regex", "json_schema", "none"], Trait.RESUME_MAY_CHANGE] = "auto"
    """How the server at the model's url is made to keep to the format of a judge's verdict."""
    timeout_s: Annotated[PositiveFloat, Trait.RESUME_MAY_CHANGE, Trait.WARN_IF_UNUSED] = 120
    """How many seconds one request to the server at the model's url may take."""
    retries: Annotated[NonNegativeInt, Trait.RESUME_MAY_CHANGE, Trait.WARN_IF_UNUSED] = 5
    """How many times a failed request to the server at the model's url is tried again."""
    extra_body: dict[str, Any] = {}
    """Further fields to add to the body of each request to the server at the model's url."""
