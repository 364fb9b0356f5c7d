"""The settings under `models.NAME`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from raylrl.config.kinds import Kind, Place, Text
from raylrl.config.section import Placed, Pooled, PositiveShare, Schedule, Section, Share, ShareBelowOne

START = "@start"  # After a policy's name: that policy as RL began.
SEQUENCES_AT_ONCE = {"vllm": 128, "transformers": 64}  # The first is the default of vLLM's AsyncLLM.
MODEL_OPTIONS_OF_0_1_0 = {"train_routers": True}  # What a run has whose stored settings lack them.


class Sampling(Section):
    max_tokens: PositiveInt = 1024
    """The most tokens in a reply."""
    min_tokens: NonNegativeInt = 0
    """Stop tokens are masked until a reply is this long."""
    temperature: NonNegativeFloat = 1.0
    """0 is greedy."""
    top_p: PositiveShare = 1.0
    """Samples from the likeliest tokens that together have this much probability."""
    top_k: NonNegativeInt = 0
    """Samples from this many of the likeliest tokens. 0 keeps all."""
    repetition_penalty: PositiveFloat = 1.0
    """Above 1, makes tokens that are in the prompt or the reply so far less likely."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens ({self.min_tokens}) exceeds max_tokens ({self.max_tokens})")
        return self

    @property
    def matches_learner(self) -> bool:
        """Whether the learner's log-probs describe the distribution that this draws from."""
        return self.temperature > 0 and self.top_p == 1 and self.top_k == 0 and self.repetition_penalty == 1

    def capped(self, max_tokens: int | None) -> "Sampling":
        if max_tokens is None or max_tokens >= self.max_tokens:
            return self
        return self.changed({"max_tokens": max_tokens, "min_tokens": min(self.min_tokens, max_tokens)})

    def changed(self, changes: dict[str, Any]) -> "Sampling":
        return Sampling(**self.model_dump(exclude_unset=True) | changes) if changes else self


class SamplingChanges(Section):
    """Fields of `Sampling` to replace; the rest stay as the model has them."""

    max_tokens: PositiveInt | None = None
    """Replaces the model's sampling.max_tokens."""
    min_tokens: NonNegativeInt | None = None
    """Replaces the model's sampling.min_tokens."""
    temperature: NonNegativeFloat | None = None
    """Replaces the model's sampling.temperature."""
    top_p: PositiveShare | None = None
    """Replaces the model's sampling.top_p."""
    top_k: NonNegativeInt | None = None
    """Replaces the model's sampling.top_k."""
    repetition_penalty: PositiveFloat | None = None
    """Replaces the model's sampling.repetition_penalty."""

    def given(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)


class Lora(Section):
    rank: NonNegativeInt = 0
    """0 trains all weights."""
    alpha: PositiveFloat | None = None
    """Unset: the rank."""
    targets: list[str] | None = None
    """The modules to adapt. Unset: all linear layers but a mixture's routers and routed experts."""
    layers: PositiveInt | None = None
    """Adapts only this many of the last layers, where the backward pass then ends."""


class LearnerSettings(Placed):
    workers: PositiveInt = 1
    """Its processes. Unset: as many as sequence_parallel, or as the plan chooses."""
    sequence_parallel: PositiveInt = 1
    """Splits each pack over this many of the workers."""
    gpus: Share = 0
    """The share of a GPU for each worker. 0 keeps it on CPUs."""
    max_gpu_memory_gb: PositiveFloat | None = None
    """The most that torch may reserve in each worker. Unset: on a shared GPU, what the plan's other roles leave."""
    zero: Annotated[int, Field(ge=0, le=3)] = 0
    """DeepSpeed's ZeRO stage."""
    offload: bool = False
    """Keeps the optimiser and the KL reference in host memory."""
    gradient_checkpointing: bool = False
    """Computes activations again in the backward pass, to save memory."""
    tiled_mlp: bool = False
    """Does the same for norms, and for feed-forward blocks a tile of tokens at a time."""
    offload_activations: bool = False
    """Turns checkpointing on, and keeps each layer's input in host memory."""
    compile: bool = True
    """In bf16 on a GPU, fuses the head and the layers with torch.compile. That delays the start."""
    micro_batch_tokens: PositiveInt = 8192
    """A pack's budget for each worker. It changes memory and speed, not the gradient."""
    deepspeed: dict[str, Any] = {}
    """Merged into DeepSpeed's config."""

    @model_validator(mode="after")
    def _offload_needs_zero(self) -> Self:
        if self.offload and self.zero == 0:
            raise ValueError("offload needs zero=1, 2 or 3")
        return self

    @model_validator(mode="after")
    def _workers_form_whole_groups(self) -> Self:
        if self.workers % self.sequence_parallel:
            raise ValueError(f"workers is {self.workers}, and must be a multiple of sequence_parallel")
        return self

    @property
    def recomputes_layers(self) -> bool:
        return self.gradient_checkpointing or self.offload_activations


class ModelSettings(Pooled):
    # A command makes a model's local paths absolute as it reads them, so none of these is a relative place.
    path: Annotated[str, Kind.ADDRESS] | None = None
    """A hub id, folder or bucket URL of a model or a PEFT adapter. With url, its name at that server."""
    adapter: Annotated[str, Kind.ADDRESS] | None = None
    """A PEFT adapter to merge into path first."""
    revisions: dict[str, Text] = {}
    """The branch, tag or commit of each hub repository that it loads. A run keeps the commits that it began with."""
    special_tokens: dict[str, Text] = {}
    """Added to the tokenizer, as in special_tokens.pad_token=<pad>. The embeddings grow if they lack a row for one."""
    merge_folder: Place | None = None
    """Where a merged or converted copy is kept. Unset: under $RAYLRL_CACHE."""
    url: Annotated[str, Field(pattern=r"^https?://"), Kind.ADDRESS] | None = None
    """The base URL of an OpenAI-compatible server that serves it."""
    alias: str | None = None
    """Another model's name, whose engines then serve this one. Its own sampling applies."""
    sampling: Sampling = Sampling()
    chat_template: Text | None = None
    """A Jinja file or text in place of the model's own. "none" sends raw text."""
    chat_template_kwargs: Annotated[dict[str, Any], Kind.TEXT] = {}
    """Variables for the chat template, such as enable_thinking."""
    response_template: Annotated[dict[str, Any] | None, Kind.TEXT] = None
    """How transformers reads its tool calls. Unset: the model's own, or a known one."""
    attempts: PositiveInt = 3
    """How often a judge is asked for a verdict that can be read. Unless it is set, compare and judge ask once."""

    # A model that we host.
    engine: Literal["vllm", "transformers"] | None = None
    """Unset: vllm on GPUs, else transformers."""
    gpus: Share = 0
    """The share of a GPU for each engine process. 0 keeps it on CPUs."""
    cpu_share: PositiveShare = 1
    """The share of a node's cores that its engine and its learner compute on."""
    tensor_parallel: PositiveInt = 1
    """GPUs for each replica."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of the engine and the learner. auto is bfloat16 where the hardware has it, and float32 for a scorer."""
    quantization: Literal["none", "int4"] | None = None
    """Unset: as its files are. none makes FP8 or MXFP4 files bf16. int4 holds it in 4 bits, as for QLoRA."""
    max_model_len: PositiveInt | None = None
    """The most tokens in a prompt and its reply. Never more than the model's own."""
    gpu_memory_utilization: PositiveShare = 0.85
    """vLLM's share of its GPU's memory."""
    max_gpu_memory_gb: PositiveFloat | None = None
    """The most that torch may reserve in each process. Unset: on a shared GPU, what the plan's other roles leave."""
    engine_kwargs: dict[str, Any] = {}
    """Given to vLLM as they are. The transformers engine reads only max_num_seqs (64)."""

    # A model behind a URL.
    api_key_env: str | None = None
    """With url: the environment variable that holds the key."""
    concurrency: PositiveInt = 32
    """With url: calls at once, over all workers."""
    requests_per_minute: PositiveFloat | None = None
    """With url: calls, retries included, are spaced evenly to keep within this."""
    tokens_per_minute: PositiveFloat | None = None
    """With url: the same for prompts plus reply budgets."""
    structured_output: Literal["auto", "regex", "json_schema", "none"] = "auto"
    """With url: how the server is held to a verdict's form."""
    timeout_s: PositiveFloat = 120
    """With url: the deadline of one call."""
    retries: NonNegativeInt = 5
    """With url: further tries of a call that fails."""
    extra_body: dict[str, Any] = {}
    """With url: added to each request."""

    # A trained model.
    warmup: bool | None = None
    """Whether it takes part in the warm-up. Unset: yes, unless it has an adapter or raylrl exported it."""
    lr: NonNegativeFloat = 1e-6
    """AdamW's peak learning rate."""
    lr_schedule: Schedule = "constant"
    """How the learning rate falls over the run."""
    lr_ramp_steps: NonNegativeInt = 0
    """Steps over which the learning rate first rises."""
    betas: tuple[ShareBelowOne, ShareBelowOne] = (0.9, 0.999)
    """AdamW's decay rates."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's weight decay."""
    max_grad_norm: NonNegativeFloat = 1.0
    """Gradients are clipped to this norm. 0 turns that off."""
    train_routers: bool = False
    """Trains a mixture's routers too. With LoRA, peft then adapts both routers and routed experts."""
    lora: Lora = Lora()
    learner: LearnerSettings = LearnerSettings()

    @property
    def is_set(self) -> bool:
        return bool(self.path or self.url or self.alias)

    @property
    def is_hosted(self) -> bool:
        return bool(self.path and not self.url and not self.alias)

    @property
    def engine_name(self) -> str:
        return self.engine or ("vllm" if self.gpus else "transformers")

    @property
    def sequences_at_once(self) -> int:
        return self.engine_kwargs.get("max_num_seqs") or SEQUENCES_AT_ONCE[self.engine_name]
