"""The task `rlaif`: the policy answers a chat prompt several times, and a judge votes between each pair of replies.

The judge prefers the reply that is nearer the setting `preference`. A reply's reward is its mean lead over the others
in its group. An evaluation plays the policy against itself as it was before RL.

A reply's *lead* over another is 0.5 if it wins every vote, -0.5 if it loses every vote, and 0 for a tie. A *steered*
reply is sampled with a system message that tells the policy to follow the preference.

A reply's `answer` is its text without any reasoning. Its `judge_failure` is set if the judge gave no usable verdict.
"""

import asyncio
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from raylrl import Context, Message, Reply, Row, Settings, SkipRow, Task, Unread, as_label, as_messages, unfolded

HERE = Path(__file__).parent
INITIAL_POLICY = "policy@start"  # The name under which raylrl serves the policy as it was before RL.
CONVERSATION_COLUMNS = ("conversation", "messages", "conversations", "prompt", "turns")
ID_COLUMNS = ("id", "conversation_id", "question_id")
# Other fields are dropped. Those of the data set WildChat say who wrote a message, and from where, which must not reach
# the files in which a run logs its samples.
KEPT_MESSAGE_FIELDS = (
    "role",
    "content",
    "name",
    "reasoning_content",
    "tool_calls",
    "tool_call_id",
    "tools",
    "chat_template_kwargs",
    "is_templated",  # This marks text that has been through the chat template already.
)
TRUE_LABELS = ("true", "yes", "y", "t", "1", "1.0")
FALSE_LABELS = ("false", "no", "n", "f", "0", "0.0", "", "none")


class RlaifSettings(Settings):
    preference: str | None = None
    """The style of reply that you want, in plain words. This setting is required."""
    steer_probability: Annotated[float, Field(ge=0, le=1)] = 0.05
    """The chance that a group's first reply is sampled with a system prompt that tells the policy to follow the
    preference. That reply is then trained on without this prompt."""
    votes: PositiveInt = 3
    """How many times the judge compares each pair of replies, in each of the two orders."""
    truncation_reward: NonNegativeFloat = 1.0
    """When only one reply of a pair was cut off, it scores minus this amount and the other scores plus this amount,
    without asking the judge. For comparison, a unanimous vote scores 0.5."""
    keep_toxic: bool = False
    """Whether to keep the rows whose `toxic` column is true. Otherwise they are skipped."""
    language: str | None = None
    """If set, a row is skipped when its `language` column names another language than this one."""

    @model_validator(mode="after")
    def _check_can_compare(self) -> Self:
        if self.preference is None or not self.preference.strip():
            raise ValueError('preference is required. Say what you want in plain words: preference="Dry and brief."')
        if self.batch.group_size < 2:
            raise ValueError("replies are compared in pairs, so batch.group_size must be at least 2")
        return self


class Rlaif(Task):
    settings_type = RlaifSettings
    settings: RlaifSettings
    judges = ("judge", INITIAL_POLICY, "frozen_judge")  # All the frozen language models that the task may call.
    scorers = ("encoder",)  # An embedding model, which stands in if there is no judge.
    prompt_folder = HERE / "prompts"  # Each NAME.txt in it becomes `self.prompts[NAME]`.
    profile_file = HERE / "profiles.yaml"  # The task's default settings for each profile, such as "cpu" or "gpu".
    columns = (*CONVERSATION_COLUMNS, "system", "toxic", "language")

    async def rollout(self, row: Row, ctx: Context) -> list[Reply]:
        """Samples a group, and gives each reply the mean of its results against each of the others.

        Between two finished replies, the result is the judge's. A finished reply beats one that was cut off by
        `truncation_reward`, with no judge. Two replies that were cut off draw.
        """
        replies = await self._sample_group(_prompt(row), ctx)
        if len(replies) < 2:  # `raylrl score` may supply a single reply, which has no opponent.
            return replies
        finished = [reply for reply in replies if not reply.truncated]
        truncated = [reply for reply in replies if reply.truncated]
        if not finished:
            for reply in replies:
                reply.dropped = "truncated"  # The reply is left out of training, and this is logged as the reason.
            return replies

        opponent_count = len(replies) - 1
        win_by_finishing = self.settings.truncation_reward
        for reply in replies:  # This is the reward of a reply that was cut off. The others' is replaced below.
            reply.reward = -win_by_finishing * len(finished) / opponent_count
        mean_leads = await self._mean_leads(row, finished, ctx)
        for reply, mean_lead in zip(finished, mean_leads, strict=True):
            total_against_finished = mean_lead * (len(finished) - 1)
            total_against_truncated = win_by_finishing * len(truncated)
            reply.reward = (total_against_finished + total_against_truncated) / opponent_count

        if not any(reply.judge_failure for reply in replies):
            distinct_rewards = {reply.reward for reply in replies}
            for reply in replies:
                reply.metrics["tied"] = len(distinct_rewards) == 1
        return replies

    async def _sample_group(self, prompt: list[Message], ctx: Context) -> list[Reply]:
        """Returns a group of replies. With the chance `steer_probability`, the first of them is steered."""
        is_steered = ctx.random.random() < self.settings.steer_probability and ctx.group_size > 1
        if is_steered:
            replies = await self._sample_steered_group(prompt, ctx)
        else:
            replies = await ctx.model("policy").sample(prompt, n=ctx.group_size)
        for reply in replies:
            reply.metrics["steered"] = is_steered and reply is replies[0]
        return replies

    async def _sample_steered_group(self, prompt: list[Message], ctx: Context) -> list[Reply]:
        """Returns a group whose first reply was told to follow the preference, so that the style appears at all.

        That reply is then moved to the plain prompt, so that the policy learns to write it without being told.
        """
        policy = ctx.model("policy")
        plain_prompt = [message for message in prompt if message["role"] != "system"]
        steering_message = {"role": "system", "content": f"{self.prompts['steer']} {self.settings.preference}"}
        (steered_reply,), plain_replies = await asyncio.gather(
            policy.sample([steering_message, *plain_prompt]),
            policy.sample(plain_prompt, n=ctx.group_size - 1),
        )
        steered_reply.group = plain_replies[0].group  # Each call of `sample` would otherwise be a group of its own.
        # `under` replaces the reply's prompt, so that the reply is judged and trained without the steering message.
        return [steered_reply.under(plain_prompt), *plain_replies]

    async def _mean_leads(self, row: Row, replies: list[Reply], ctx: Context, judge: str = "judge") -> list[float]:
        """Returns each reply's mean lead over the others, from -0.5 to 0.5."""
        preference = str(self.settings.preference)
        if self.settings.has_model("judge"):
            question = self.prompts["question"]
            return await ctx.compare(replies, preference, votes=self.settings.votes, question=question, model=judge)
        request = _prompt(row)[-1]["content"]
        return await _mean_leads_by_similarity(replies, preference, request, ctx)

    async def evaluate(self, row: Row, ctx: Context) -> list[Reply]:
        """Pairs each reply with one of the initial policy's. Its reward is 1 for a win, 0.5 for a draw, and else 0.

        Only the judge decides here: a reply wins nothing for having finished.
        """
        replies, opponents = await asyncio.gather(
            ctx.model("policy").sample(_prompt(row), n=ctx.group_size),
            ctx.model(INITIAL_POLICY).sample(_prompt(row), n=ctx.group_size),
        )
        # A judge that is the policy itself would drift during training, so a frozen copy judges in its place.
        judge = "frozen_judge" if self._judge_is_the_policy else "judge"
        pairs = [[reply, opponent] for reply, opponent in zip(replies, opponents, strict=True)]
        leads_by_pair = await asyncio.gather(*(self._mean_leads(row, pair, ctx, judge) for pair in pairs))

        for reply, opponent, (lead, _opponents_lead) in zip(replies, opponents, leads_by_pair, strict=True):
            if lead > 0:
                reply.reward = 1.0
            elif lead < 0:
                reply.reward = 0.0
            else:
                reply.reward = 0.5
            reply.info["opponent"] = opponent.text
            reply.metrics["truncated"] = reply.truncated
            if not reply.judge_failure:
                reply.metrics["win_rate"] = reply.reward
                reply.metrics["tied"] = lead == 0
        return replies

    @property
    def _judge_is_the_policy(self) -> bool:
        """Whether the settings have `models.judge.alias=policy`."""
        return self.settings.resolve_alias("judge") == "policy"

    def frozen_models(self) -> list[str]:
        """Returns the models to start beside the policy."""
        names = ["judge"] if self.settings.has_model("judge") else ["encoder"]
        if self.settings.eval.every:  # The run has evaluations, which need the opponent.
            names.append(INITIAL_POLICY)
        return names

    def unread_settings(self, command: str) -> list[Unread]:
        """Returns the settings that would have no effect.

        Setting one is an error only if its `Unread` has a *refusal*, which is the error's text. Otherwise the user gets
        only a note. `causes` are the settings that make it ineffective. An `Unread` with `unless_column` applies only
        if no row has a value in that column.
        """
        settings = self.settings
        unread = []
        if not settings.has_model("judge"):
            # `raylrl rows` only shows the rows, and SFT and DPO (the offline algorithms) score nothing.
            would_judge = command != "rows" and not settings.is_offline
            refusal = "there is no LLM judge. Set models.judge.url or models.judge.path."
            judge_keys = ["votes", "prompts.question"]
            unread.append(Unread(judge_keys, refusal if would_judge else None, causes=["models.judge", "profile"]))
        if not self._judge_is_the_policy:
            # `models.frozen_judge` is then never called. Naming a model for it is refused, and its other settings are
            # only listed.
            refusal = "it stands in only for a judge that is the policy. Set it for models.judge."
            choosing_keys = [f"models.frozen_judge.{name}" for name in ("path", "url", "alias")]
            unread.append(Unread(choosing_keys, refusal, causes=["models.judge"]))
            unread.append(Unread(["models.frozen_judge"]))
        refusal = "no row is marked with a language. Name that column in data.columns.language, or leave it out."
        unread.append(Unread(["language"], refusal, causes=["data.train", "data.eval"], unless_column="language"))
        return unread

    def notes(self) -> list[str]:
        """Returns what to tell the user at the start."""
        notes = [f'The preference is "{self.settings.preference}"']
        default_preference = self.defaults(self.settings.profile).get("preference")
        if self.settings.preference == default_preference:
            notes.append('That is a demonstration. Give your own as preference="...".')
        if not self.settings.has_model("judge"):
            notes.append(
                "There is no LLM judge: similarity to the preference and to the request "
                f"({self.settings.models['encoder'].path}) stands in for it, which follows topics and moods, and not "
                "instructions. Set models.judge.url or models.judge.path for the published reward."
            )
        return notes

    def validate(self, row: Row) -> Row:
        """Returns a row with only `messages`, and any `id` and `system`. Skips toxic rows and other languages."""
        messages = _messages_to_answer(row)
        if not self.settings.keep_toxic and _is_toxic(row):
            raise SkipRow("it is marked as toxic, and keep_toxic is false")
        language = row.get("language")
        wanted_language = self.settings.language
        if wanted_language and language and str(language).lower() != wanted_language.lower():
            raise SkipRow(f"its language is not {wanted_language}")

        valid_row: Row = {}
        id_column = _first_column_with_a_value(row, ID_COLUMNS)
        if id_column:
            valid_row["id"] = row[id_column]
        valid_row["messages"] = messages
        if row.get("system") and not any(message["role"] == "system" for message in messages):
            # `as_messages` turns any form of content into text, but accepts only a whole conversation.
            system_message, *_ = as_messages([{"role": "system", "content": row["system"]}, *messages])
            valid_row["system"] = system_message["content"]
        return valid_row

    def first_prompts(self, row: Row) -> dict[str, list[Message]]:
        return {"policy": _prompt(row)}


async def _mean_leads_by_similarity(replies: list[Reply], preference: str, request: str, ctx: Context) -> list[float]:
    """Stands in for the judge: of two replies, the one with the higher similarity wins every vote.

    A reply's similarity is the lower of its cosines with the preference and with the user's request. Without the
    request, one phrase from the preference would win every pair.
    """
    answers = [reply.answer for reply in replies]
    cosines_by_reply = await ctx.scorer("encoder").similarity(answers, [preference, request])
    similarities = [min(cosines) for cosines in cosines_by_reply]
    opponent_count = max(len(replies) - 1, 1)
    mean_leads = []
    for reply, similarity in zip(replies, similarities, strict=True):
        reply.metrics["similarity"] = similarity
        wins = sum(similarity > opponents_similarity for opponents_similarity in similarities)
        losses = sum(similarity < opponents_similarity for opponents_similarity in similarities)
        mean_leads.append((wins - losses) / 2 / opponent_count)  # Winning every vote is a lead of 1/2.
    return mean_leads


def _prompt(row: Row) -> list[Message]:
    """Returns a valid row's prompt. A whole "Human: ... Assistant: ..." dialogue in one message is split into turns.

    `validate` does not merge `system` into `messages`, because earlier runs chose their held-out rows by `messages`
    alone, and must keep the same rows when they are resumed.
    """
    messages = unfolded(row["messages"])
    if row.get("system"):
        return [{"role": "system", "content": row["system"]}, *messages]
    return list(messages)


def _messages_to_answer(row: Row) -> list[Message]:
    """Returns the row's conversation without its closing answers. Skips a row in which nothing is left to answer."""
    # If the row has none of these columns, the KeyError names "conversation".
    column = _first_column_with_a_value(row, CONVERSATION_COLUMNS) or "conversation"
    conversation = row[column]
    if column == "turns" and isinstance(conversation, list):
        # The later questions of a benchmark such as MT-Bench follow answers that the row lacks.
        conversation = conversation[0]
    if isinstance(conversation, list) and all(_is_empty_message(message) for message in conversation):
        raise SkipRow("the conversation is empty")

    messages = []
    for message in as_messages(conversation):  # This parses a plain text, or a conversation in any layout.
        messages.append({field: value for field, value in message.items() if field in KEPT_MESSAGE_FIELDS})
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages or messages[-1]["role"] != "user" or not messages[-1]["content"].strip():
        raise SkipRow("no user turn is left to answer")
    return messages


def _is_empty_message(message: object) -> bool:
    return isinstance(message, dict) and message.get("content") == ""


def _first_column_with_a_value(row: Row, columns: tuple[str, ...]) -> str | None:
    for column in columns:
        if row.get(column) is not None:
            return column
    return None


def _is_toxic(row: Row) -> bool:
    """Returns whether the row's `toxic` column is true."""
    label = as_label(row.get("toxic"))  # The value as stripped, lower-case text. A missing value gives "none".
    if label not in TRUE_LABELS + FALSE_LABELS:
        raise ValueError(f"toxic is {row['toxic']!r:.60}; expected true or false")
    return label in TRUE_LABELS
