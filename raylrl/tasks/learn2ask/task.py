"""Given the start of a logged consultation, ask one question or stop. The rest of the log supplies the reward."""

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
from raylrl.tasks.learn2ask.reward import STOP, Scores, content_score, format_score, reference_items, scores_by_rule
from raylrl.tasks.learn2ask.settings import Learn2AskSettings

HERE = Path(__file__).parent
SPEAKERS = {"user": "patient", "assistant": "doctor"}
SCORES = {"format_score": (0, 1), "content_score": (0, 1)}
LABELS = ("cid", "decision_truth", "info_truth")
SHAPES_ANSWERS = {"path", "adapter", "url", "extra_body", "chat_template", "chat_template_kwargs", "max_model_len"}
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
    scorers = ("encoder",)
    columns = ("messages", *LABELS, "diagn")
    prompt_folder = HERE / "prompts"
    profile_file = HERE / "profiles.yaml"

    async def rollout(self, row: Row, ctx: Context) -> list[Reply]:
        replies = await ctx.model("policy").sample(self._prompt(row), n=ctx.group_size)
        scores = {reply: scores_by_rule(reply.answer, row.get("decision_truth")) for reply in replies}
        questions = [reply for reply in replies if scores[reply] is None]
        if self._has_judge:
            graded = await asyncio.gather(*(self._judge(reply, row, ctx) for reply in questions))
        else:
            graded = await self._stand_in(questions, row, ctx)
        scores |= zip(questions, graded, strict=True)
        for reply, parts in scores.items():
            assert parts is not None
            reply.reward = parts.reward(self.settings.train_mode, self.settings.fusion_mode)
            reply.metrics["action_score"] = parts.action
            if not reply.judge_failure or self.settings.on_judge_failure == "zero":
                reply.metrics |= {"content_score": parts.content, "format_score": parts.format}
        return replies

    async def _judge(self, reply: Reply, row: Row, ctx: Context) -> Scores:
        transcript = []
        for turn in [*row["messages"], {"role": "assistant", "content": reply.answer}]:
            if turn["role"] in SPEAKERS:
                transcript.append({"role": SPEAKERS[turn["role"]], "content": " ".join(turn["content"].split())})
        rubric = Rubric(self.prompts["judge"], SCORES, step=0.5, form="tags")
        found = await ctx.grade(reply, rubric, transcript, reference=str(row.get("info_truth")))
        return Scores(1.0, found["content_score"], found["format_score"])

    async def _stand_in(self, questions: list[Reply], row: Row, ctx: Context) -> list[Scores]:
        texts = [reply.answer for reply in questions]
        similarities = await ctx.scorer("encoder").similarity(texts, reference_items(row.get("info_truth")))
        pairs = zip(similarities, texts, strict=True)
        return [Scores(1.0, content_score(each), format_score(text)) for each, text in pairs]

    def _prompt(self, row: Row) -> list[Message]:
        return [{"role": "system", "content": self._instructions}, *row["messages"]]

    @cached_property
    def _instructions(self) -> str:
        names = ["policy"] if self.settings.train_mode == "Ra" else ["policy", "stop_rule"]
        return " ".join(self.prompts[name] for name in names)

    @property
    def _has_judge(self) -> bool:
        return self.settings.has_model("judge")

    def frozen_models(self) -> list[str]:
        return ["judge" if self._has_judge else "encoder"]

    def unread_settings(self, command: str) -> list[Unread]:
        settings = self.settings
        unread = [
            Unread(["system_prompt"], "each prompt of this task has its own. Replace it with prompts.policy=FILE.")
        ]
        if settings.train_mode != "Ra+Rs":
            unread.append(Unread(["fusion_mode"]))  # An ablation crosses the two modes, so this is no mistake.
        if settings.train_mode == "Ra":
            refusal = "with train_mode=Ra the policy never stops. Leave it out."
            unread.append(Unread(["prompts.stop_rule"], refusal, ["train_mode"]))
        if not settings.has_model("judge"):
            would_judge = command != "rows" and not settings.is_offline
            refusal = "there is no LLM judge. Set models.judge.url or models.judge.path."
            keys = ["prompts.judge", "prompts.extraction", "extraction"]
            unread.append(Unread(keys, refusal if would_judge else None, ["models.judge", "profile"]))
        return unread

    def notes(self) -> list[str]:
        if self._has_judge:
            return []
        return [
            f"There is no LLM judge: content is scored by similarity ({self.settings.models['encoder'].path}) and "
            "format by counting questions, and raw logs get the patient's later answers as info_truth. "
            "Set models.judge.url or models.judge.path for the published reward."
        ]

    def validate(self, row: Row) -> Row:
        messages = as_messages(row["messages"])
        if not any(message["role"] == "user" for message in messages):
            raise ValueError("messages has none from the patient (role user)")
        is_plain_text = messages[0]["content"] == row["messages"]
        row = row | {"messages": messages}
        if self.is_raw(row) and not is_plain_text:
            return row
        decision, info = row.get("decision_truth"), row.get("info_truth")
        label = "continue" if decision is None else as_label(decision)
        if label not in ("continue", "stop"):
            raise ValueError(f'decision_truth is {describe(decision)}; expected "continue" or "stop"')
        if isinstance(info, list) and all(isinstance(item, str) for item in info):
            info = ", ".join(info)
        if not isinstance(info, str | None):
            raise ValueError(f"info_truth is {describe(info)}; expected text")
        if label == "stop" and "info_truth" in row:  # A table cannot tell its empty text from none.
            info = info or ""
        return row | {"decision_truth": label, "info_truth": info}

    def first_prompts(self, row: Row) -> dict[str, list[Message]]:
        if self.is_raw(row):
            *_, (longest, _) = preparation.cuts(row["messages"])
            row = {"messages": longest}
        return {"policy": self._prompt(row)}

    def row_id(self, row: Row) -> str | None:
        return None if row.get("cid") is None else str(row["cid"])

    def asked_in(self, row: Row) -> object:
        return row["messages"]

    def conversation_id(self, row: Row) -> str:
        if row.get("session_id") is not None:
            return str(row["session_id"])
        return str(row["cid"]).rsplit("_", 1)[0] if row.get("cid") is not None else repr(row["messages"][:2])

    def is_raw(self, row: Row) -> bool:
        has_no_labels = all(row.get(label) is None for label in LABELS)
        return has_no_labels and (row.get("session_id") is not None or row["messages"][-1]["role"] == "assistant")

    async def prepare(self, row: Row, ctx: Context) -> list[Row]:
        if not self.is_raw(row):
            ctx.count("already prepared")
            return [row]
        session = derive_seed(row["messages"]) if row.get("session_id") is None else row["session_id"]
        cuts = list(preparation.cuts(row["messages"]))
        found = await asyncio.gather(*(self._disclosed(remaining, ctx) for _, remaining in cuts[:-1]))
        rows = []
        for number, ((context, _), items) in enumerate(zip(cuts, [*found, []], strict=True), 1):
            is_last = number == len(cuts)  # Only after the last cut does the patient say no more.
            if not items and not is_last:
                ctx.count("failed" if items is None else "dropped with nothing to ask")
                continue
            labels = {"decision_truth": "stop" if is_last else "continue", "info_truth": ", ".join(items or [])}
            origin = {"cid": f"{session}_{number}", "session_id": session, "diagn": row.get("diagn")}
            rows.append(origin | {"messages": context} | labels)
        return rows

    async def _disclosed(self, remaining: list[Message], ctx: Context) -> list[str] | None:
        if not self._has_judge:
            return preparation.later_answers(remaining)
        return await preparation.extract(remaining, self.prompts["extraction"], self.settings.extraction, ctx)

    def preparation_inputs(self) -> object:
        if not self._has_judge:
            return None
        judge = self.settings.models[self.settings.target_of("judge")]
        return judge.model_dump(include=SHAPES_ANSWERS), self.settings.extraction, self.prompts["extraction"]

    def demonstrations(self, row: Row) -> dict[str, list[list[Message]]]:
        """Every context gets both kinds of reply, so the warm-up teaches their form, and leaves when to stop to RL."""
        question = WARMUP_QUESTIONS[derive_seed(row["messages"]) % len(WARMUP_QUESTIONS)]
        replies = [question] if self.settings.train_mode == "Ra" else [question, STOP]
        return {"policy": [[*self._prompt(row), {"role": "assistant", "content": text}] for text in replies]}

    def summarize(self, results: Sequence[Episode]) -> dict[str, float]:
        return evaluation_table(results)
