"""The policy writes notes on a user after a conversation, and a judge grades them against a teacher's."""

import asyncio
import functools
import json
import re
from collections.abc import Sequence
from pathlib import Path

from raylrl import Context, Message, ModelFailure, Reply, Row, Rubric, Task, read_rows
from raylrl.tasks.reflection import rows
from raylrl.tasks.reflection.benchmark import run_benchmark
from raylrl.tasks.reflection.notes import KEYS, fields_of, reflection_prompt
from raylrl.tasks.reflection.settings import ReflectionSettings
from raylrl.tasks.reflection.simulation import Cast, converse, player_of

HERE = Path(__file__).parent
ROLES = ("teacher", "user", "agent")
TOP_SCORE = 3
# Cosines of all-MiniLM-L6-v2: notes on other preferences lie below the first, and the right ones above the second.
UNRELATED, ON_TARGET = 0.3, 0.9


class Reflection(Task):
    settings_type = ReflectionSettings
    settings: ReflectionSettings
    judges = ("judge", *ROLES, "stand_in")
    scorers = ("encoder",)
    prompt_folder = HERE / "prompts"
    profile_file = HERE / "profiles.yaml"
    columns = rows.COLUMNS

    async def rollout(self, row: Row, ctx: Context) -> list[Reply]:
        replies = await ctx.model("policy").sample(row["messages"][:-1], n=ctx.group_size)
        await asyncio.gather(*(self._score(reply, row, ctx) for reply in replies))
        return replies

    async def _score(self, reply: Reply, row: Row, ctx: Context) -> None:
        fields = fields_of(reply.answer)
        # Repair would make a whole object of one that was cut off.
        reply.metrics["format"] = fields.keys() >= set(KEYS) and not reply.truncated
        notes, gold = fields.get("agent_notes"), rows.gold_notes(row)
        if notes and self.settings.has_model("judge"):
            corrections = "\n".join(f"{n}. {' '.join(it.split())}" for n, it in enumerate(row[rows.CORRECTIONS], 1))
            material = {"corrections": corrections or "None.", "gold_notes": gold, "candidate_notes": notes}
            rubric = Rubric(self.prompts["judge"], {"reflection_score": (0, TOP_SCORE)}, role="user")
            score = (await ctx.grade(reply, rubric, material))["reflection_score"]
        else:
            reply.metrics["reflection_score"] = score = await _by_similarity(notes, gold, ctx) if notes else 0.0
        reply.reward = self.settings.format_reward * reply.metrics["format"] + score

    async def evaluate(self, row: Row, ctx: Context) -> list[Reply]:
        if rows.kind_of(row) == "profile":
            return await run_benchmark(Cast(ctx, self.settings, self.prompts), row, row["problems"])
        return await self.rollout(row, ctx)

    def validate(self, row: Row) -> Row:
        match rows.kind_of(row):
            case "training":
                return rows.training_row(row)
            case "log":
                return rows.log(row)
            case "logs":
                return row | {"generated_conversations": list(map(rows.log, row["generated_conversations"]))}
            case "profile":  # The problems travel with it, as the workers may not see their file.
                problems = list(map(rows.problem, row.get("problems") or self._problems))
                return rows.profile(row) | {"problems": problems[: self.settings.sessions]}

    @functools.cached_property
    def _problems(self) -> list[Row]:
        if not self.settings.problems:
            raise ValueError("a user's profile needs problems. Set problems=FILE")
        return read_rows(self.settings.problems, rows.problem, ("problem", "solution"))

    def validation_inputs(self) -> object:
        return super().validation_inputs(), self.settings.problems and self._problems

    def is_raw(self, row: Row) -> bool:
        return rows.kind_of(row) not in (("training", "profile") if self.settings.benchmark else ("training",))

    async def prepare(self, row: Row, ctx: Context) -> list[Row]:
        if not self.is_raw(row):
            ctx.count("already prepared")
            return [row]
        cast = Cast(ctx, self.settings, self.prompts)
        if rows.kind_of(row) == "profile":
            work = [self._simulated_row(cast, row, problem) for problem in row["problems"]]
        else:
            logs = row["generated_conversations"] if rows.kind_of(row) == "logs" else [row]
            work = [self._taught_row(cast, it["conversation"], it["full_conversation_log"]) for it in logs]
        # One user's rows are held out together.
        origin = {} if row.get("i") is None else {"session_id": f"user-{row['i']}"}
        made = []
        for result in await asyncio.gather(*work, return_exceptions=True):
            if isinstance(result, ModelFailure):
                ctx.count("failed")
                ctx.count(f"failed because {re.sub(r'[0-9]+ tokens', 'N tokens', str(result))}")
            elif isinstance(result, BaseException):
                raise result
            else:
                made.append(origin | result)
        return made

    async def _simulated_row(self, cast: Cast, user: Row, problem: Row) -> Row:
        session = await converse(cast, user, problem)
        return await self._taught_row(cast, session.conversation, session.log)

    async def _taught_row(self, cast: Cast, conversation: Sequence[Message], log: list[Row]) -> Row:
        prompt = reflection_prompt(self.prompts["reflection"], "", conversation)
        fields = await cast.fill_in("teacher", prompt, KEYS, required=KEYS)
        answer = {"role": "assistant", "content": json.dumps({key: fields[key] for key in KEYS}, ensure_ascii=False)}
        return {"messages": [*prompt, answer], rows.CORRECTIONS: rows.corrections_in(log)}

    def preparation_inputs(self) -> object:
        settings = self.settings
        players = [settings.models[settings.target_of(player_of(role, settings))] for role in ROLES]
        models = [it.model_dump(include={"path", "adapter", "url", "extra_body", "chat_template"}) for it in players]
        limits = settings.seed, settings.max_rounds, settings.max_field_characters
        return models, [settings.models[role].sampling for role in ROLES], limits, dict(self.prompts)

    def first_prompts(self, row: Row) -> dict[str, list[Message]]:
        if rows.kind_of(row) == "training":
            return {"policy": row["messages"][:-1]}
        return {"policy": reflection_prompt(self.prompts["reflection"], "", [])}  # Its conversations are yet to come.

    def demonstrations(self, row: Row) -> dict[str, list[list[Message]]]:
        return {"policy": [row["messages"]]}

    def frozen_models(self) -> list[str]:
        roles = [role for role in ROLES if self.settings.has_model(role)]
        return ["judge" if self.settings.has_model("judge") else "encoder", *roles]

    def notes(self) -> list[str]:
        settings, notes = self.settings, []
        if Path(str(settings.data.train)).parent == HERE.resolve() and not settings.benchmark:
            notes.append("The authors' rows are not public, so these are synthetic. Set data.train to your own.")
        elif settings.problems and Path(settings.problems).parent == HERE.resolve():
            notes.append("Any user's profile gets three synthetic problems. Set problems=FILE to your own.")
        if not settings.has_model("judge"):
            notes.append(
                f"There is no LLM judge: similarity to the gold notes ({settings.models['encoder'].path}) stands in "
                f"for it. In simulations, {settings.models['stand_in'].path} plays any part that has no model, and is "
                "too small to make sense. Set models.judge.url or models.judge.path for the published recipe."
            )
        return notes


async def _by_similarity(notes: str, gold: str, ctx: Context) -> float:
    ((cosine,),) = await ctx.scorer("encoder").similarity([notes], [gold])
    return TOP_SCORE * min(max((cosine - UNRELATED) / (ON_TARGET - UNRELATED), 0.0), 1.0)
