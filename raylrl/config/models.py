"""`ModelSettings`, the settings under `models.NAME`, and the part of them that every kind of model has.

A model is *hosted* if raylrl loads its weights, *remote* if a server at its `url` serves it, or an *alias* of another
model. A hosted model may also be *trained*. The settings of each kind are in a file of their own, and `ModelSettings`
joins them, so that the user sees one flat list.

A `Trait` on a field says how the rest of raylrl treats the setting. A *fork* is a new run that starts from another
run's checkpoint. A config file that gives a setting marked `IMPLIES_HOSTING` is taken to mean that raylrl loads the
model. A change to a setting that `AFFECTS_PROMPTS` makes the cached checks of prompts' lengths stale. A policy's frozen
copy from before RL inherits each setting that `AFFECTS_REPLIES`. Giving a setting that is for `HOSTED_MODELS_ONLY` to
another kind of model is an error, unless the setting is `SILENT_IF_UNUSED`.

A `Place` is a path or a URL, and a `PositiveShare` is a number above 0 and at most 1. `VerbatimText` and `Kind.TEXT`
mark values that are stored exactly as given. A `Kind.ADDRESS` means the same in any working directory. The base class
`Pooled` adds the settings `replicas`, `cpus`, `accelerator` and `labels`.

A resumed run may change a model's setting only if a `RESUME_` trait allows that, on the setting or on its section.
"""

from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from raylrl.config.hosted_model import HostedModelSettings
from raylrl.config.kinds import Kind, Place, VerbatimText
from raylrl.config.remote_model import RemoteModelSettings
from raylrl.config.section import Pooled, PositiveShare, Section
from raylrl.config.trained_model import TrainedModelSettings
from raylrl.config.traits import Trait

START_SUFFIX = "@start"  # `NAME@start` is the name of a frozen copy of the policy NAME, as it was when RL began.

# A command makes a model's local path absolute as it reads it, so the path means the same in any working directory.
ModelAddress = Annotated[str, Kind.ADDRESS]
ServerUrl = Annotated[str, Field(pattern=r"^https?://"), Kind.ADDRESS]


class Sampling(Section):
    max_tokens: PositiveInt = 1024
    """The most tokens that the model may write in one reply."""
    min_tokens: NonNegativeInt = 0
    """The fewest tokens in a reply. Stop tokens cannot be sampled until the reply is this long."""
    temperature: NonNegativeFloat = 1.0
    """The sampling temperature. 0 means greedy decoding."""
    top_p: PositiveShare = 1.0
    """Each token is sampled from the likeliest tokens that together have this much probability. 1 keeps all tokens."""
    top_k: NonNegativeInt = 0
    """Each token is sampled from this many of the likeliest tokens. 0 keeps all tokens."""
    repetition_penalty: PositiveFloat = 1.0
    """A value above 1 makes tokens less likely if they already occur in the prompt or the reply."""

    @model_validator(mode="after")
    def _check_min_is_within_max(self) -> Self:
        if self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens ({self.min_tokens}) exceeds max_tokens ({self.max_tokens})")
        return self

    @property
    def is_plain_softmax(self) -> bool:
        """Whether tokens are drawn from the plain softmax at the temperature, which is what training differentiates."""
        return self.temperature > 0 and self.top_p == 1 and self.top_k == 0 and self.repetition_penalty == 1

    def with_token_limit(self, max_tokens: int | None) -> "Sampling":
        """Returns these settings with replies limited to `max_tokens`, if that is below their own limit."""
        if max_tokens is None or max_tokens >= self.max_tokens:
            return self
        return self.with_changes({"max_tokens": max_tokens, "min_tokens": min(self.min_tokens, max_tokens)})

    def with_changes(self, changes: dict[str, Any]) -> "Sampling":
        """Returns these settings with the fields in `changes` replaced and checked."""
        if not changes:
            return self
        # A field that nobody set stays unset, as only the fields that were set are sent to a remote model.
        values = self.model_dump(exclude_unset=True) | changes
        return Sampling(**values)


class SamplingChanges(Section):
    """Values to use in place of a model's own `Sampling` for one purpose, such as evaluation."""

    max_tokens: PositiveInt | None = None
    """If set, this is used in place of the model's own sampling.max_tokens."""
    min_tokens: NonNegativeInt | None = None
    """If set, this is used in place of the model's own sampling.min_tokens."""
    temperature: NonNegativeFloat | None = None
    """If set, this is used in place of the model's own sampling.temperature."""
    top_p: PositiveShare | None = None
    """If set, this is used in place of the model's own sampling.top_p."""
    top_k: NonNegativeInt | None = None
    """If set, this is used in place of the model's own sampling.top_k."""
    repetition_penalty: PositiveFloat | None = None
    """If set, this is used in place of the model's own sampling.repetition_penalty."""

    def non_null_fields(self) -> dict[str, Any]:
        """Returns the fields that are set, in the form that `Sampling.with_changes` takes."""
        return self.model_dump(exclude_none=True)


class CommonModelSettings(Pooled):
    """The settings that say which model this is, and how it is prompted and sampled.

    The fields marked `HOSTED_MODELS_ONLY` would fit `HostedModelSettings`, but moving them would change the order of
    the fields. A stored config.yaml has that order, and the keys of cached rows depend on it.
    """

    path: Annotated[ModelAddress | None, Trait.FORK_CANNOT_CHANGE, Trait.NEEDED_FOR_EXPORT] = None
    """The Hugging Face hub id, folder or bucket URL of a model or a PEFT adapter. If url is set, this is the model's
    name at that server."""
    adapter: Annotated[
        ModelAddress | None,
        Trait.HOSTED_MODELS_ONLY,
        Trait.FORK_CANNOT_CHANGE,
        Trait.NEEDED_FOR_EXPORT,
        Trait.IMPLIES_HOSTING,
    ] = None
    """A PEFT adapter that is merged into the model at `path` before the model is used."""
    revisions: Annotated[
        dict[str, VerbatimText],
        Trait.HOSTED_MODELS_ONLY,
        Trait.FORK_CANNOT_CHANGE,
        Trait.AFFECTS_REPLIES,
        Trait.NEEDED_FOR_EXPORT,
    ] = {}
    """The branch, tag or commit to load from each of the model's hub repositories, by the repository's id. A resumed
    run keeps the commits that it began with."""
    special_tokens: Annotated[
        dict[str, VerbatimText],
        Trait.HOSTED_MODELS_ONLY,
        Trait.FORK_CANNOT_CHANGE,
        Trait.AFFECTS_PROMPTS,
        Trait.AFFECTS_REPLIES,
        Trait.NEEDED_FOR_EXPORT,
    ] = {}
    """Special tokens to add to the tokenizer, as in `special_tokens.pad_token=<pad>`. The embeddings grow if they have
    no row for a new token."""
    merge_folder: Annotated[
        Place | None,
        Trait.HOSTED_MODELS_ONLY,
        Trait.RESUME_MAY_CHANGE,
        Trait.SILENT_IF_UNUSED,
    ] = None
    """Merging an adapter or converting weights makes a copy of the model. This is the folder for that copy. If unset,
    the copy goes under $RAYLRL_CACHE."""
    url: Annotated[ServerUrl | None, Trait.RESUME_MAY_CHANGE] = None
    """The base URL of an OpenAI-compatible server that serves the model. If it is set, raylrl does not load the
    model."""
    alias: str | None = None
    """The name of another of the run's models, which then answers for this one. This model's own sampling settings
    still apply."""
    sampling: Annotated[Sampling, Trait.RESUME_MAY_CHANGE, Trait.AFFECTS_REPLIES] = Sampling()
    chat_template: Annotated[
        VerbatimText | None,
        Trait.HOSTED_MODELS_ONLY,
        Trait.AFFECTS_PROMPTS,
        Trait.AFFECTS_REPLIES,
        Trait.NEEDED_FOR_EXPORT,
    ] = None
    """A Jinja chat template to use in place of the model's own, as a file or as text. With "none", prompts are sent as
    raw text."""
    chat_template_kwargs: Annotated[
        dict[str, Any], Kind.TEXT, Trait.AFFECTS_PROMPTS, Trait.AFFECTS_REPLIES, Trait.NEEDED_FOR_EXPORT
    ] = {}
    """Variables to pass to the chat template, as in chat_template_kwargs.enable_thinking=false."""
    response_template: Annotated[
        dict[str, Any] | None, Kind.TEXT, Trait.HOSTED_MODELS_ONLY, Trait.AFFECTS_PROMPTS, Trait.AFFECTS_REPLIES
    ] = None
    """Describes how the model writes tool calls, so that they can be parsed. It is a dictionary in transformers'
    response-template format. If unset, the model's own is used, or else a known format that fits its chat template."""
    attempts: Annotated[PositiveInt, Trait.RESUME_MAY_CHANGE] = 3
    """The most times that a judge is asked until its verdict can be parsed. If you do not set this, ctx.grade asks up
    to 3 times, but ctx.compare and ctx.judge ask only once."""

    @property
    def is_set(self) -> bool:
        """Whether there is a model behind this name. A task may name a model, such as a judge, that is optional."""
        return bool(self.path or self.url or self.alias)

    @property
    def is_hosted(self) -> bool:
        """Whether raylrl loads this model's weights itself."""
        return bool(self.path and not self.url and not self.alias)


# pydantic orders the fields from the last base class to the first.
class ModelSettings(TrainedModelSettings, RemoteModelSettings, HostedModelSettings, CommonModelSettings):
    """All the settings of one model. The class that declares a field says which kind of model reads it."""
