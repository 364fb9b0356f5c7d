"""The task `learn2ask`: given the start of a logged consultation, the policy asks the patient one question, or stops.

The rest of the log supplies the reward. A training row has these columns:

- `messages`: the consultation so far. The patient is the "user", and the doctor is the "assistant".
- `decision_truth`: "continue" if the patient went on to say more, and otherwise "stop".
- `info_truth`: the facts that the patient went on to disclose, separated by commas.
- `cid`: the row's id, such as "17_2" for the second row that was cut from session 17.

A raw row is a whole consultation without those labels. `prepare` cuts it into training rows.

A question is *due* if `decision_truth` is "continue". The setting `train_mode` chooses what is rewarded, in the paper's
terms: "Ra" is what the policy asks, "Rs" is when it stops, and "Ra+Rs" is both. `fusion_mode` then says whether
the two scores are multiplied or added.

A reply's `answer` is its text without any reasoning.
"""

import asyncio
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from raylrl import (
    Context,
    Episode,
    Message,
    Reply,
    Row,
    Rubric,
    Task,
    Unread,
    as_label,
    as_messages,
    derive_seed,
    describe,
)
from raylrl.tasks.learn2ask import preparation
from raylrl.tasks.learn2ask.evaluation import evaluation_table
from raylrl.tasks.learn2ask.reward import STOP_TAG, Scores, content_score, format_score, scores_by_rule, split_facts
from raylrl.tasks.learn2ask.settings import Learn2AskSettings

HERE = Path(__file__).parent
SPEAKER_BY_ROLE = {"user": "patient", "assistant": "doctor"}
JUDGE_SCORE_RANGES = {"format_score": (0, 1), "content_score": (0, 1)}
LABEL_COLUMNS = ("cid", "decision_truth", "info_truth")
# The settings of a model that change what it answers.
ANSWER_SETTINGS = {"path", "adapter", "url", "extra_body", "chat_template", "chat_template_kwargs", "max_model_len"}
WARMUP_QUESTIONS = (
    "Is it mild, moderate or severe?",
    "Did it start today, this week or earlier?",
    "Is it constant, or does it come and go?",
    "Is it worse at rest or with activity?",
    "Is the symptom on one side or on both?",
    "Does the symptom feel sharp or dull?",
)


class Learn2Ask(Task):
    settings_type = Learn2AskSettings
    settings: Learn2AskSettings
    scorers = ("encoder",)  # An embedding model, which stands in if there is no judge.
    columns = ("messages", *LABEL_COLUMNS, "diagn")  # `diagn` is the diagnosis, which is only carried along.
    prompt_folder = HERE / "prompts"  # Each NAME.txt in it becomes `self.prompts[NAME]`.
    profile_file = HERE / "profiles.yaml"  # The task's default settings for each profile, such as "cpu" or "gpu".

    async def rollout(self, row: Row, ctx: Context) -> list[Reply]:
        """Samples a group of replies. Rules score the decisions, and a judge scores the questions that were due."""
        replies = await ctx.model("policy").sample(self._prompt(row["messages"]), n=ctx.group_size)
        scores_by_reply: dict[Reply, Scores] = {}  # Replies compare by identity, even if their texts are equal.
        questions = []
        for reply in replies:
            rule_scores = scores_by_rule(reply.answer, row.get("decision_truth"))
            if rule_scores is None:  # The reply asks a question that was due, which no rule can score.
                questions.append(reply)
            else:
                scores_by_reply[reply] = rule_scores

        if self._has_judge:
            question_scores = await asyncio.gather(*(self._score_by_judge(reply, row, ctx) for reply in questions))
        else:
            question_scores = await self._score_by_similarity(questions, row, ctx)
        scores_by_reply.update(zip(questions, question_scores, strict=True))

        for reply, scores in scores_by_reply.items():
            reply.reward = scores.reward(self.settings.train_mode, self.settings.fusion_mode)
            reply.metrics["action_score"] = scores.action
            # A judge that fails gives zeros, which count as scores only if the user has asked for that.
            if not reply.judge_failure or self.settings.on_judge_failure == "zero":
                reply.metrics["content_score"] = scores.content
                reply.metrics["format_score"] = scores.format
        return replies

    async def _score_by_judge(self, question: Reply, row: Row, ctx: Context) -> Scores:
        """Returns the scores of a question that was due, as the judge grades it against the row's `info_truth`."""
        conversation = [*row["messages"], {"role": "assistant", "content": question.answer}]
        transcript = []
        for message in conversation:
            if message["role"] in SPEAKER_BY_ROLE:
                one_line = " ".join(message["content"].split())
                transcript.append({"role": SPEAKER_BY_ROLE[message["role"]], "content": one_line})
        # The judge is offered 0, 0.5 and 1, and writes each score in a tag. `material` is what it is shown to grade.
        rubric = Rubric(self.prompts["judge"], JUDGE_SCORE_RANGES, step=0.5, form="tags")
        grades = await ctx.grade(question, rubric, material=transcript, reference=str(row.get("info_truth")))
        return Scores(action=1.0, content=grades["content_score"], format=grades["format_score"])

    async def _score_by_similarity(self, questions: list[Reply], row: Row, ctx: Context) -> list[Scores]:
        """Returns the scores of questions that were due, where there is no judge and an encoder stands in for it."""
        texts = [question.answer for question in questions]
        disclosed_facts = split_facts(row.get("info_truth"))
        similarities = await ctx.scorer("encoder").similarity(texts, disclosed_facts)  # [questions, facts]
        scores = []
        for text, cosines in zip(texts, similarities, strict=True):
            scores.append(Scores(action=1.0, content=content_score(cosines), format=format_score(text)))
        return scores

    def _prompt(self, consultation: list[Message]) -> list[Message]:
        return [{"role": "system", "content": self._instructions}, *consultation]

    @cached_property
    def _instructions(self) -> str:
        """The policy's system message. With train_mode=Ra, it does not mention stopping."""
        if self.settings.train_mode == "Ra":
            return self.prompts["policy"]
        return f"{self.prompts['policy']} {self.prompts['stop_rule']}"

    @property
    def _has_judge(self) -> bool:
        return self.settings.has_model("judge")

    def frozen_models(self) -> list[str]:
        """Returns the models to start beside the policy."""
        return ["judge"] if self._has_judge else ["encoder"]

    def unread_settings(self, command: str) -> list[Unread]:
        """Returns the settings that would have no effect.

        Each `Unread` lists some such settings. To set one is an error only if its `Unread` has a refusal, which is the
        error's message. `causes` are the settings that make it ineffective.
        """
        settings = self.settings
        refusal = "each prompt of this task has its own. Replace it with prompts.policy=FILE."
        unread = [Unread(["system_prompt"], refusal)]
        if settings.train_mode != "Ra+Rs":
            # An ablation tries every train_mode with every fusion_mode, so this is only listed, and not refused.
            unread.append(Unread(["fusion_mode"]))
        if settings.train_mode == "Ra":
            refusal = "with train_mode=Ra the policy never stops. Leave it out."
            unread.append(Unread(["prompts.stop_rule"], refusal, causes=["train_mode"]))
        if not self._has_judge:
            # `raylrl rows` only shows the rows, and SFT and DPO (the offline algorithms) score nothing.
            would_judge = command != "rows" and not settings.is_offline
            refusal = "there is no LLM judge. Set models.judge.url or models.judge.path."
            judge_keys = ["prompts.judge", "prompts.extraction", "extraction"]
            unread.append(Unread(judge_keys, refusal if would_judge else None, causes=["models.judge", "profile"]))
        return unread

    def notes(self) -> list[str]:
        """Returns what to tell the user at the start."""
        if self._has_judge:
            return []
        return [
            f"There is no LLM judge: content is scored by similarity ({self.settings.models['encoder'].path}) and "
            "format by counting questions, and raw logs get the patient's later answers as info_truth. "
            "Set models.judge.url or models.judge.path for the published reward."
        ]

    def validate(self, row: Row) -> Row:
        """Returns the row with parsed messages and, unless it is a raw log, with its labels in their standard form."""
        messages = as_messages(row["messages"])  # This parses a plain text, or a conversation in any layout.
        if not any(message["role"] == "user" for message in messages):
            raise ValueError("messages has none from the patient (role user)")
        is_plain_text = messages[0]["content"] == row["messages"]  # A single text is one question, and never a log.
        row = row | {"messages": messages}
        if self.is_raw(row) and not is_plain_text:
            return row
        decision_truth = _decision_truth(row)
        return row | {"decision_truth": decision_truth, "info_truth": _info_truth(row, decision_truth)}

    def first_prompts(self, row: Row) -> dict[str, list[Message]]:
        """Returns the policy's prompt. For a raw log, that is the longest of the prompts that it will be cut into."""
        consultation = row["messages"]
        if self.is_raw(row):
            consultation = preparation.cuts_after_patient_turns(consultation)[-1].context
        return {"policy": self._prompt(consultation)}

    def row_id(self, row: Row) -> str | None:
        return None if row.get("cid") is None else str(row["cid"])

    def asked_in(self, row: Row) -> object:
        """Returns what identifies the row, which is its consultation without our instructions."""
        return row["messages"]

    def conversation_id(self, row: Row) -> str:
        """Returns an id that all cuts of one consultation share, so that they are held out together."""
        if row.get("session_id") is not None:
            return str(row["session_id"])
        if row.get("cid") is not None:
            session, *_ = str(row["cid"]).rsplit("_", maxsplit=1)
            return session
        opening_exchange = row["messages"][:2]
        return repr(opening_exchange)

    def is_raw(self, row: Row) -> bool:
        """Returns whether the row is a whole log: it has no labels, and it has a session or ends with the doctor."""
        if any(row.get(column) is not None for column in LABEL_COLUMNS):
            return False
        return row.get("session_id") is not None or row["messages"][-1]["role"] == "assistant"

    async def prepare(self, row: Row, ctx: Context) -> list[Row]:
        """Cuts a log after each of the patient's turns, and labels each cut with what the patient disclosed later."""
        if not self.is_raw(row):
            ctx.count("already prepared")
            return [row]
        session_id = row.get("session_id")
        if session_id is None:
            session_id = derive_seed(row["messages"])  # A hash that is the same in every process.

        def training_row(number: int, cut: preparation.Cut, decision_truth: str, facts: list[str]) -> Row:
            return {
                "cid": f"{session_id}_{number}",
                "session_id": session_id,
                "diagn": row.get("diagn"),
                "messages": cut.context,
                "decision_truth": decision_truth,
                "info_truth": ", ".join(facts),
            }

        # Only after the last cut does the patient say no more.
        *earlier_cuts, last_cut = preparation.cuts_after_patient_turns(row["messages"])
        facts_by_cut = await asyncio.gather(*(self._disclosed_facts(cut.remaining, ctx) for cut in earlier_cuts))
        rows = []
        for number, (cut, facts) in enumerate(zip(earlier_cuts, facts_by_cut, strict=True), start=1):
            if facts is None:
                ctx.count("failed")
            elif not facts:
                ctx.count("dropped with nothing to ask")
            else:
                rows.append(training_row(number, cut, "continue", facts))
        rows.append(training_row(len(earlier_cuts) + 1, last_cut, "stop", facts=[]))
        return rows

    async def _disclosed_facts(self, remaining: list[Message], ctx: Context) -> list[str] | None:
        """Returns what the patient disclosed in the rest of a consultation, or None if the judge failed."""
        if not self._has_judge:
            return preparation.patient_messages(remaining)
        return await preparation.extract_facts(remaining, self.prompts["extraction"], self.settings.extraction, ctx)

    def preparation_inputs(self) -> object:
        """Returns all that the prepared rows depend on, which is part of the key under which they are cached."""
        if not self._has_judge:
            return None
        judge_name = self.settings.resolve_alias("judge")  # The judge may be a second name for another model.
        judge_settings = self.settings.models[judge_name].model_dump(include=ANSWER_SETTINGS)
        return judge_settings, self.settings.extraction, self.prompts["extraction"]

    def demonstrations(self, row: Row) -> dict[str, list[list[Message]]]:
        """Returns a stock question and the stop tag as answers to the same prompt.

        The warm-up, which is SFT before RL, thus teaches the form of both kinds of reply. RL teaches when to stop.
        """
        stable_hash = derive_seed(row["messages"])
        question_index = stable_hash % len(WARMUP_QUESTIONS)
        answers = [WARMUP_QUESTIONS[question_index]]
        if self.settings.train_mode != "Ra":
            answers.append(STOP_TAG)
        conversations = []
        for answer in answers:
            conversations.append([*self._prompt(row["messages"]), {"role": "assistant", "content": answer}])
        return {"policy": conversations}

    def summarize(self, results: Sequence[Episode]) -> dict[str, float]:
        """Returns an evaluation's metrics, given each row with its scored replies."""
        return evaluation_table(results)


def _decision_truth(row: Row) -> str:
    """Returns the row's `decision_truth` as "continue" or "stop". A row without one is taken to continue."""
    decision = row.get("decision_truth")
    if decision is None:
        return "continue"
    label = as_label(decision)  # The value as stripped, lower-case text.
    if label not in ("continue", "stop"):
        raise ValueError(f'decision_truth is {describe(decision)}; expected "continue" or "stop"')
    return label


def _info_truth(row: Row, decision_truth: str) -> str | None:
    """Returns the row's `info_truth` as one text, or None if it has none."""
    info = row.get("info_truth")
    if isinstance(info, list) and all(isinstance(fact, str) for fact in info):
        info = ", ".join(info)
    if not isinstance(info, str | None):
        raise ValueError(f"info_truth is {describe(info)}; expected text")
    if info is None and decision_truth == "stop" and "info_truth" in row:
        return ""  # `prepare` gives a "stop" row an empty text here, which a CSV file reads back as a missing value.
    return info
