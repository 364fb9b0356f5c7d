"""The policy answers a chat prompt twice, and a judge votes on which answer is nearer the preference."""

import asyncio
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from raylrl import Context, Message, Reply, Row, Settings, SkipRow, Task, Unread, as_label, as_messages, unfolded

HERE = Path(__file__).parent
START = "policy@start"
CONVERSATION_FIELDS = ("conversation", "messages", "conversations", "prompt", "turns")
# WildChat's turns also say who wrote them, and from where. That must not reach the sample files.
TURN_FIELDS = (
    "role",
    "content",
    "name",
    "reasoning_content",
    "tool_calls",
    "tool_call_id",
    "tools",
    "chat_template_kwargs",
    "is_templated",
)
YES, NO = ("true", "yes", "y", "t", "1", "1.0"), ("false", "no", "n", "f", "0", "0.0", "", "none")


class RlaifSettings(Settings):
    preference: str | None = None
    """The style of reply that you want, in plain words. This setting is required."""
    steer_probability: Annotated[float, Field(ge=0, le=1)] = 0.05
    """The chance that a group's first reply is sampled with a system prompt that tells the policy to follow the
    preference. That reply is then trained on without this prompt."""
    votes: PositiveInt = 3
    """How many times the judge compares each pair of replies, in each of the two orders."""
    truncation_reward: NonNegativeFloat = 1.0
    """The margin by which a finished reply beats one that was cut off. The judge is not asked about such a pair."""
    keep_toxic: bool = False
    """Whether to keep the rows whose `toxic` column is true. Otherwise they are skipped."""
    language: str | None = None
    """If set, a row is skipped when its `language` column names another language than this one."""

    @model_validator(mode="after")
    def _can_compare(self) -> Self:
        if not (self.preference or "").strip():
            raise ValueError('preference is required. Say what you want in plain words: preference="Dry and brief."')
        if self.batch.group_size < 2:
            raise ValueError("replies are compared in pairs, so batch.group_size must be at least 2")
        return self


class Rlaif(Task):
    settings_type = RlaifSettings
    settings: RlaifSettings
    judges = ("judge", START, "frozen_judge")
    scorers = ("encoder",)
    prompt_folder = HERE / "prompts"
    profile_file = HERE / "profiles.yaml"
    columns = (*CONVERSATION_FIELDS, "system", "toxic", "language")

    async def rollout(self, row: Row, ctx: Context) -> list[Reply]:
        replies = await self._sample(_prompt(row), ctx)
        finished = [reply for reply in replies if not reply.truncated]
        if len(replies) < 2:  # From `raylrl score`.
            return replies
        if not finished:
            for reply in replies:
                reply.dropped = "truncated"
            return replies
        # A reward is the mean over a reply's opponents. One that finished beats one that did not, with no judge.
        opponents, win = len(replies) - 1, self.settings.truncation_reward
        for reply in replies:
            reply.reward = -win * len(finished) / opponents
        for reply, lead in zip(finished, await self._compare(row, finished, ctx), strict=True):
            reply.reward = (lead * (len(finished) - 1) + win * (len(replies) - len(finished))) / opponents
        if not any(reply.judge_failure for reply in replies):
            for reply in replies:
                reply.metrics["tied"] = len({it.reward for it in replies}) == 1
        return replies

    async def _sample(self, prompt: list[Message], ctx: Context) -> list[Reply]:
        policy, is_steered = (
            ctx.model("policy"),
            ctx.random.random() < self.settings.steer_probability and ctx.group_size > 1,
        )
        if is_steered:
            plain = [message for message in prompt if message["role"] != "system"]
            order = {"role": "system", "content": f"{self.prompts['steer']} {self.settings.preference}"}
            (first,), rest = await asyncio.gather(
                policy.sample([order, *plain]), policy.sample(plain, ctx.group_size - 1)
            )
            first.group = rest[0].group
            replies = [first.under(plain), *rest]
        else:
            replies = await policy.sample(prompt, ctx.group_size)
        for reply in replies:
            reply.metrics["steered"] = is_steered and reply is replies[0]
        return replies

    async def _compare(self, row: Row, replies: list[Reply], ctx: Context, judge: str = "judge") -> list[float]:
        preference = str(self.settings.preference)
        if self.settings.has_model("judge"):
            question = self.prompts["question"]
            return await ctx.compare(replies, preference, votes=self.settings.votes, question=question, model=judge)
        # A reply must be near the user's request too, or one phrase of the preference would win every pair.
        wanted = [preference, _prompt(row)[-1]["content"]]
        similarities = await ctx.scorer("encoder").similarity([reply.answer for reply in replies], wanted)
        cosines = [min(to_both) for to_both in similarities]
        for reply, cosine in zip(replies, cosines, strict=True):
            reply.metrics["similarity"] = cosine
        # The nearer reply gets every vote.
        leads = [[(ours > theirs) - (ours < theirs) for theirs in cosines] for ours in cosines]
        return [sum(each) / 2 / max(len(replies) - 1, 1) for each in leads]

    async def evaluate(self, row: Row, ctx: Context) -> list[Reply]:
        """The win rate against the policy as RL began. Only the judge decides: finishing wins nothing here."""
        ours, theirs = await asyncio.gather(
            *(ctx.model(name).sample(_prompt(row), ctx.group_size) for name in ("policy", START))
        )
        # A judge that is trained with the policy would drift.
        judge = "frozen_judge" if self.settings.target_of("judge") == "policy" else "judge"
        pairs = [list(pair) for pair in zip(ours, theirs, strict=True)]
        results = await asyncio.gather(*(self._compare(row, pair, ctx, judge) for pair in pairs))
        for (reply, opponent), (lead, _) in zip(pairs, results, strict=True):
            reply.reward, reply.info["opponent"] = (1 + (lead > 0) - (lead < 0)) / 2, opponent.text
            reply.metrics["truncated"] = reply.truncated
            if not reply.judge_failure:
                reply.metrics |= {"win_rate": reply.reward, "tied": not lead}
        return ours

    def frozen_models(self) -> list[str]:
        return [
            "judge" if self.settings.has_model("judge") else "encoder",
            *([START] if self.settings.eval.every else []),
        ]

    def unread_settings(self, command: str) -> list[Unread]:
        settings, unread = self.settings, []
        if not settings.has_model("judge"):
            would_judge = command != "rows" and not settings.is_offline
            refusal = "there is no LLM judge. Set models.judge.url or models.judge.path."
            keys = ["votes", "prompts.question"]
            unread.append(Unread(keys, refusal if would_judge else None, ["models.judge", "profile"]))
        if settings.target_of("judge") != "policy":
            refusal = "it stands in only for a judge that is the policy. Set it for models.judge."
            sources = [f"models.frozen_judge.{name}" for name in ("path", "url", "alias")]
            unread += [Unread(sources, refusal, ["models.judge"]), Unread(["models.frozen_judge"])]
        unmarked = "no row is marked with a language. Name that column in data.columns.language, or leave it out."
        return [*unread, Unread(["language"], unmarked, ["data.train", "data.eval"], unless_column="language")]

    def notes(self) -> list[str]:
        notes = [f'The preference is "{self.settings.preference}"']
        if self.settings.preference == self.defaults(self.settings.profile).get("preference"):
            notes.append('That is a demonstration. Give your own as preference="...".')
        if not self.settings.has_model("judge"):
            notes.append(
                "There is no LLM judge: similarity to the preference and to the request "
                f"({self.settings.models['encoder'].path}) stands in for it, which follows topics and moods, and not "
                "instructions. Set models.judge.url or models.judge.path for the published reward."
            )
        return notes

    def validate(self, row: Row) -> Row:
        field = next((name for name in CONVERSATION_FIELDS if row.get(name) is not None), "conversation")
        # The later questions of a benchmark such as MT-Bench follow answers that the row lacks.
        turns = row[field][0] if field == "turns" and isinstance(row[field], list) else row[field]
        if isinstance(turns, list) and all(isinstance(it, dict) and it.get("content") == "" for it in turns):
            raise SkipRow("the conversation is empty")
        messages = []
        for turn in as_messages(turns):
            messages.append({name: value for name, value in turn.items() if name in TURN_FIELDS})
        while messages and messages[-1]["role"] == "assistant":
            messages.pop()
        if not messages or messages[-1]["role"] != "user" or not messages[-1]["content"].strip():
            raise SkipRow("no user turn is left to answer")
        if not self.settings.keep_toxic and _is_toxic(row):
            raise SkipRow("it is marked as toxic, and keep_toxic is false")
        language, wanted = row.get("language"), self.settings.language
        if wanted and language and str(language).lower() != wanted.lower():
            raise SkipRow(f"its language is not {wanted}")
        name = next((row[it] for it in ("id", "conversation_id", "question_id") if row.get(it) is not None), None)
        kept = ({} if name is None else {"id": name}) | {"messages": messages}
        if row.get("system") and not any(turn["role"] == "system" for turn in messages):
            kept["system"] = as_messages([{"role": "system", "content": row["system"]}, *messages])[0]["content"]
        return kept

    def first_prompts(self, row: Row) -> dict[str, list[Message]]:
        return {"policy": _prompt(row)}


def _prompt(row: Row) -> list[Message]:
    """The row keeps its `system` apart from its messages, by which stored runs were split."""
    system = [{"role": "system", "content": row["system"]}] if row.get("system") else []
    return [*system, *unfolded(row["messages"])]


def _is_toxic(row: Row) -> bool:
    label = as_label(row.get("toxic"))
    if label not in YES + NO:
        raise ValueError(f"toxic is {row['toxic']!r:.60}; expected true or false")
    return label in YES
