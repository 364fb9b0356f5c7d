"""What a task is, and what it may use. A task knows nothing of Ray, devices or losses."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar, Protocol, TypeVar

from raylrl.config.resolve import read_profile
from raylrl.config.settings import Settings
from raylrl.conversation.types import Message
from raylrl.data.columns import IDS
from raylrl.messages import as_messages
from raylrl.records import BertScore, Episode, Execution, Reply, Row
from raylrl.tasks.quoting import Material
from raylrl.tasks.rubric import Rubric
from raylrl.tasks.unread import Unread
from raylrl.tasks.user_code import UserFunction

T = TypeVar("T")
NOT_ABOUT_ROWS = {
    *("output", "start_from", "verdicts", "wandb", "seed", "steps", "epochs", "models", "batch", "loss", "kl"),
    *("cluster", "colocate", "rollout", "sync", "timeouts", "budget", "checkpoint", "recovery"),
}


class Endpoint(Protocol):
    """What agent code needs for the `openai` client."""

    base_url: str
    api_key: str
    model: str

    @property
    def reply(self) -> Reply:
        """Once it has closed: the last call's reply, whose reward applies to all of its calls."""


class Model(Protocol):
    async def sample(
        self,
        messages: Sequence[Message] | str,
        n: int = 1,
        *,
        pattern: str | None = None,
        max_total_tokens: int | None = None,
        **sampling: Any,
    ) -> list[Reply]:
        """`n` replies that form one group. Raises `ModelFailure` if the prompt is too long, or no answer comes.

        `sampling` replaces fields of the model's sampling settings. `pattern` is a regular expression that a frozen
        model is held to, if we host it or vLLM serves it.
        """

    async def continue_from(
        self, reply: Reply, messages: Sequence[Message] | str, n: int = 1, **sampling: Any
    ) -> list[Reply]:
        """The next turn, after `reply`'s exact tokens and then `messages`. Its replies form a new group."""

    async def extend(
        self,
        reply: Reply,
        messages: Sequence[Message] | str,
        *,
        cut_to_fit: bool = False,
        max_total_tokens: int | None = None,
        **sampling: Any,
    ) -> Reply:
        """The next turn of one trajectory. It replaces `reply` in its group, and its reward applies to every turn.

        A tool's result that does not fit the context is cut. With `cut_to_fit=True`, so is any other message.
        Once the trajectory has `max_total_tokens` after its first prompt, returns `reply` itself, with the `ending`
        "tokens".
        """

    async def act(
        self,
        messages: Sequence[Message] | str,
        tools: Sequence[Callable[..., Any]],
        n: int = 1,
        *,
        max_turns: int = 8,
        max_total_tokens: int | None = None,
        tool_timeout_s: float = 120,
        **sampling: Any,
    ) -> list[Reply]:
        """`n` trajectories that form one group. Each is its last turn, whose `ending` says why there is no other."""

    def endpoint(self) -> AbstractAsyncContextManager[Endpoint]:
        """Serves this model to one attempt of an agent. An episode's attempts form one group."""

    async def logprobs(self, reply: Reply) -> list[float]:
        """This model's log-prob of each token that was sampled, over all turns. Both must have one tokenizer."""

    async def respond_to(self, reply: Reply, instructions: str, **sampling: Any) -> str:
        """What this model says next, as the user in `reply`'s conversation. It sees no system message of that."""


class Scorer(Protocol):
    async def similarity(self, texts: Sequence[str], references: Sequence[str]) -> list[list[float]]:
        """The cosine between each text and each reference."""

    async def score(self, texts: Sequence[str | Sequence[Message]]) -> list[float] | None:
        """A reward model's raw output for each text, or for each conversation under its own chat template.

        None if it is the task's `reward_model`, and not trained yet.
        """

    async def bertscore(self, texts: Sequence[str], references: Sequence[str], *, layer: int) -> list[BertScore]:
        """Each text against the reference at its index, with no IDF and no rescaling. Empty text scores 0."""


SandboxProgram = tuple[str, Mapping[str, str | bytes | Path]]  # Its code and its files.


class Sandbox(Protocol):
    async def run(self, code: str, files: Mapping[str, str | bytes | Path] | None = None) -> Execution:
        """Runs Python in a folder that holds only `files`: each is its content, or a `Path` to read it from.

        Raises `SandboxFailure` if the fault is not the program's. Uncaught, that leaves the episode unscored.
        """

    async def run_linked(self, first: SandboxProgram, second: SandboxProgram) -> list[Execution]:
        """Runs two programs at once, each in a sandbox of its own. Their standard inputs are the ends of one socket."""

    async def python(self, code: str) -> str:
        """A tool for `act`: what the program printed, or how it failed."""


class Context(Protocol):
    """One row's access to the run."""

    steps: int | None
    """The run's RL steps in all, also under `epochs`. None where nothing trains."""
    group_size: int
    random: random.Random
    """Seeded by the run and the episode."""

    @property
    def sandbox(self) -> Sandbox: ...

    def model(self, name: str) -> Model: ...

    def scorer(self, name: str) -> Scorer: ...

    async def grade(
        self,
        reply: Reply,
        rubric: Rubric,
        material: Material | None = None,
        *,
        reference: str | None = None,
        model: str = "judge",
    ) -> dict[str, float]:
        """The rubric's scores, which also go into `reply.metrics`. The judge sees `material`, quoted as data.

        That is by default the reply and its prompt. If no attempt gives a verdict, a missing score is 0 and
        `reply.judge_failure` is set, so that `on_judge_failure` decides what becomes of the reward.
        """

    async def compare(
        self, replies: Sequence[Reply], criterion: str, *, votes: int = 3, question: str = ..., model: str = "judge"
    ) -> list[float]:
        """Each reply's mean lead over the others, from -0.5 to 0.5, by `votes` judgements of each pair in each order.

        The replies answer one prompt. One that could be compared with no other gets 0, and a `judge_failure`.
        """

    async def judge(
        self, reply: Reply, messages: Sequence[Message], *, pattern: str | None = None, model: str = "judge"
    ) -> str | None:
        """Asks for a verdict on `reply` with a prompt of your own, and records it there.

        If there is none, or it is empty or cut off, sets `reply.judge_failure` and returns None. Equal replies with one
        prompt share a verdict, and asking again about the same reply is a new draw.
        """

    async def call(self, function: Callable[..., T], *arguments: Any, timeout_s: float = 30) -> T:
        """Runs your own code on the main thread of another process. Raises `SandboxFailure` if that must be killed."""

    async def in_thread(
        self, function: Callable[..., Any], *arguments: Any, timeout_s: float | None = None, keeps_thread: bool = False
    ) -> Any:
        """Runs your own plain or async code as a tool is run: in this process, where it keeps its state.

        With `keeps_thread`, the methods of the object that it returns later run on the thread that made the object.
        Raises `SandboxFailure` after `timeout_s`.
        """

    def count(self, name: str) -> None:
        """Adds one to a counter that is reported with the step, or with the prepared rows."""


class Task:
    """Rows, named models, and `rollout`, which turns a row into scored replies. Every other method is optional."""

    settings_type: ClassVar[type[Settings]] = Settings
    policies: ClassVar[tuple[str, ...]] = ("policy",)
    """The trained models."""
    judges: ClassVar[tuple[str, ...]] = ("judge",)
    """Frozen language models, hosted or remote. "policy@start" is that policy as RL began."""
    scorers: tuple[str, ...] = ()
    """Encoders and reward models."""
    reward_model: ClassVar[str | None] = None
    """The one of `scorers` that a run trains on `preferences`, unless it is trained already."""
    uses_sandbox: ClassVar[bool] = False
    """Starts the sandbox at once, so that a machine that cannot confine programs is refused before any training."""
    columns: Sequence[str] = ()
    """Those that it reads. A file may have them in any letter case, and with spaces or hyphens for underscores."""
    prompt_folder: ClassVar[Path | None] = None
    """Each NAME.txt in it becomes `self.prompts[NAME]`, unless the setting `prompts.NAME` names another file."""

    profile_file: ClassVar[Path | None] = None
    """A YAML file of `defaults`: a section for each profile, over one named `all`."""

    settings: Settings
    prompts: Mapping[str, str]
    functions: Mapping[str, UserFunction]
    """The functions that `Settings.named_functions` lists, by their `./file.py:function` text."""

    async def rollout(self, row: Row, ctx: Context) -> Sequence[Reply]:
        """The replies to train on, with their rewards set."""
        raise TypeError(f"{type(self).__name__} must define `async def rollout(self, row, ctx)`")

    @classmethod
    def defaults(cls, profile: str) -> dict[str, Any]:
        """Settings that replace the profile's, as nested dictionaries.

        Under "when", keys such as "algo=ppo" or "command=score" hold settings that apply only then.
        """
        return read_profile(cls.profile_file, profile) if cls.profile_file else {}

    def notes(self) -> list[str]:
        """What the user should be told at the start, such as that its reward differs from the paper's."""
        return []

    def unread_settings(self, command: str) -> list[Unread]:
        """The settings that it would not read as things stand. One that a user gives is refused, or else listed."""
        return []

    def frozen_models(self) -> list[str]:
        """The models to start beside the policies. Any other starts on first use."""
        return [name for name in self.settings.models if name not in self.policies and self.settings.has_model(name)]

    def validate(self, row: Row) -> Row:
        """The row as `rollout` wants it. Raises ValueError, KeyError for a missing field, or `SkipRow`."""
        return row | {"messages": as_messages(row["messages"])} if "messages" in row else row

    def check_rows(self, rows: Iterable[Row]) -> None:
        """Raises ValueError for a fault in a source's valid rows as a whole, such as a column that none has."""

    def first_prompts(self, row: Row) -> dict[str, list[Message]]:
        """Each policy's prompt, so that its length is checked before any weights load."""
        return {name: row["messages"] for name in self.policies if "messages" in row}

    def row_id(self, row: Row) -> str | None:
        """The row's name in the logs. None names it by its place in the file."""
        return None if row.get("id") is None else str(row["id"])

    def asked_in(self, row: Row) -> object:
        """What the row asks, as text, messages or any JSON value. Rows that ask the same are the same row.

        Of messages, only the roles, texts and tool calls count. The default is the first prompt, or else the columns.
        """
        prompts = list(self.first_prompts(row).values())
        if not prompts:
            return without_ids(row)
        return prompts[0] if all(prompt == prompts[0] for prompt in prompts) else prompts

    def conversation_id(self, row: Row) -> str:
        """Rows with the same id are held out together.

        Unless a task defines this, a row with no `session_id` goes with those that open with the same question.
        """
        return repr(row.get("messages", row)) if row.get("session_id") is None else str(row["session_id"])

    def validation_inputs(self) -> object:
        """All that its methods for rows depend on, other than its code, its prompts and `data`. It keys their cache.

        A task of your own with any such method is neither cached nor checked on several cores, unless it defines this
        one too. It thereby promises that they keep no state from row to row. The default is the settings, less
        those in `NOT_ABOUT_ROWS`, such as `seed`, `models` and `batch`: add any of those that your methods read.
        """
        return self.settings.model_dump(exclude=NOT_ABOUT_ROWS)

    def is_raw(self, row: Row) -> bool:
        """If any row is raw, `run` and `eval` put its whole source through `prepare` first."""
        return False

    async def prepare(self, row: Row, ctx: Context) -> list[Row]:
        """The training rows that a raw row gives. Call `ctx.count("failed")` for each that cannot be made."""
        return [row]

    def preparation_inputs(self) -> object:
        """All that `prepare` depends on, other than the rows and the task's code. It keys the cache."""
        return self.settings.model_dump(exclude={"output", "start_from", "verdicts", "wandb"}), dict(self.prompts)

    def demonstrations(self, row: Row) -> dict[str, list[list[Message]]]:
        """For the warm-up and SFT: for each policy, conversations whose last message it should learn to write."""
        return {}

    def preferred(self, row: Row) -> dict[str, list[tuple[list[Message], list[Message]]]]:
        """For DPO: for each policy, (chosen, rejected) conversations that differ in their last message."""
        return {}

    def gold_answer(self, row: Row) -> str | None:
        """A reply that should score well. The reward is tried on it before training, and `raylrl try` shows it."""
        found = (row.get(it) for it in ("solution", "answer", "reference", "ground_truth"))
        return next((str(it) for it in found if isinstance(it, str | int | float)), None)

    async def preferences(self, row: Row, ctx: Context) -> Sequence[tuple[str, str]]:
        """For the reward model: (chosen, rejected) texts. The policies are as the warm-up left them."""
        return []

    async def evaluate(self, row: Row, ctx: Context) -> Sequence[Reply]:
        """Like `rollout`, on a held-out row."""
        return await self.rollout(row, ctx)

    def summarize(self, results: Sequence[Episode]) -> dict[str, float]:
        """An evaluation's metrics, beside the reward. By default, the mean of each of the replies' metrics."""
        return mean_metrics(reply.metrics for episode in results for reply in episode.replies)


def without_ids(row: Row) -> Row:
    """The columns that do more than name the row. A row with no others is known by its ids."""
    others = {name: value for name, value in row.items() if name not in IDS}
    return others or row


def mean_metrics(measured: Iterable[Mapping[str, float]]) -> dict[str, float]:
    values = defaultdict(list)
    for metrics in measured:
        for name, value in metrics.items():
            values[name].append(value)
    return {name: fmean(each) for name, each in values.items()}
