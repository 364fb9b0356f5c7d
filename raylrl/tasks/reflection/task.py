"""The task `reflection`: after a conversation, the policy writes notes on how this user wants to be answered.

A judge grades those notes against the gold notes, which a teacher model wrote. Training needs rows that have gold
notes. `prepare` makes such rows from logged conversations, or from users' profiles, for which it simulates
conversations first. A row is of one of four kinds:

- "training": the prompt and the teacher's reply, with the *corrections*: the messages in which the user asked the agent
  to keep to a preference.
- "log" and "logs": one logged conversation, or several of one user.
- "profile": a user's persona and preferences.

A *role* is a part that a model plays in a simulation, and a role's *player* is the model that answers for it. The
player is the role's own model if it has one, or else the judge or `stand_in`, and samples with the role's settings.

A reply's `answer` is its text without any reasoning.
"""

import asyncio
import functools
import json
import re
from collections.abc import Sequence
from pathlib import Path

from raylrl import Context, Message, ModelFailure, Reply, Row, Rubric, Task, read_rows
from raylrl.tasks.reflection import rows
from raylrl.tasks.reflection.benchmark import run_benchmark
from raylrl.tasks.reflection.notes import REFLECTION_KEYS, parse_json_fields, reflection_prompt
from raylrl.tasks.reflection.settings import ReflectionSettings
from raylrl.tasks.reflection.simulation import RolePlayers, model_for_role, simulate_conversation

HERE = Path(__file__).parent
ROLES = ("teacher", "user", "agent")  # The parts that models play in preparing rows and in the benchmark.
TOP_SCORE = 3
# These suit the encoder all-MiniLM-L6-v2.
UNRELATED_COSINE = 0.3  # Notes on other preferences have a lower cosine with the gold notes than this.
ON_TARGET_COSINE = 0.9  # Right notes have a higher cosine with the gold notes than this.
ANSWER_SETTINGS = {"path", "adapter", "url", "extra_body", "chat_template"}  # These change what a model answers.
TOKEN_COUNT = re.compile(r"[0-9]+ tokens")


class Reflection(Task):
    settings_type = ReflectionSettings
    settings: ReflectionSettings
    judges = ("judge", *ROLES, "stand_in")  # All the frozen language models. "stand_in" is a small one, for CPUs.
    scorers = ("encoder",)  # An embedding model, which scores the notes if there is no judge.
    prompt_folder = HERE / "prompts"  # Each NAME.txt in it becomes `self.prompts[NAME]`.
    profile_file = HERE / "profiles.yaml"  # The default settings for each kind of hardware, and not users' profiles.
    columns = rows.COLUMNS

    async def rollout(self, row: Row, ctx: Context) -> list[Reply]:
        replies = await ctx.model("policy").sample(_prompt(row), n=ctx.group_size)
        await asyncio.gather(*(self._set_reward(reply, row, ctx) for reply in replies))
        return replies

    async def _set_reward(self, reply: Reply, row: Row, ctx: Context) -> None:
        """Rewards a reply for having the right format, and for the quality of its notes."""
        fields = parse_json_fields(reply.answer)
        # JSON repair would make a whole object of one that was cut off, so being cut off is checked too.
        has_right_format = all(key in fields for key in REFLECTION_KEYS) and not reply.truncated
        reply.metrics["format"] = has_right_format

        notes = fields.get("agent_notes")
        if not notes:
            score = 0.0
            reply.metrics["reflection_score"] = score
        elif self.settings.has_model("judge"):
            score = await self._score_by_judge(reply, notes, row, ctx)  # `ctx.grade` records the metric itself.
        else:
            score = await _score_by_similarity(notes, rows.gold_notes(row), ctx)
            reply.metrics["reflection_score"] = score
        reply.reward = self.settings.format_reward * has_right_format + score

    async def _score_by_judge(self, reply: Reply, notes: str, row: Row, ctx: Context) -> float:
        """Returns the judge's score for the notes, from 0 to `TOP_SCORE`.

        If the judge fails, the score is 0, and the setting `on_judge_failure` decides what becomes of the reward.
        """
        correction_lines = []
        for number, correction in enumerate(row[rows.CORRECTIONS_COLUMN], start=1):
            one_line = " ".join(correction.split())
            correction_lines.append(f"{number}. {one_line}")
        material = {
            "corrections": "\n".join(correction_lines) or "None.",
            "gold_notes": rows.gold_notes(row),
            "candidate_notes": notes,
        }
        rubric = Rubric(self.prompts["judge"], {"reflection_score": (0, TOP_SCORE)}, role="user")
        grades = await ctx.grade(reply, rubric, material)
        return grades["reflection_score"]

    async def evaluate(self, row: Row, ctx: Context) -> list[Reply]:
        """Runs the benchmark on a user's profile. A training row is scored as in training."""
        if rows.kind_of(row) == "profile":
            players = RolePlayers(ctx, self.settings, self.prompts)
            return await run_benchmark(players, user=row, problems=row["problems"])
        return await self.rollout(row, ctx)

    def validate(self, row: Row) -> Row:
        match rows.kind_of(row):
            case "training":
                return rows.validate_training_row(row)
            case "log":
                return rows.validate_log(row)
            case "logs":
                logs = [rows.validate_log(log) for log in row["generated_conversations"]]
                return row | {"generated_conversations": logs}
            case "profile":
                # The problems go into the row, as the rollout workers may not see their file. Each problem gives one
                # simulated conversation, and `sessions` limits their number.
                raw_problems = row.get("problems") or self._shared_problems
                problems = [rows.validate_problem(problem) for problem in raw_problems]
                return rows.validate_profile(row) | {"problems": problems[: self.settings.sessions]}

    @functools.cached_property
    def _shared_problems(self) -> list[Row]:
        """The rows of the setting `problems`, for every profile that has no problems of its own."""
        if not self.settings.problems:
            raise ValueError("a user's profile needs problems. Set problems=FILE")
        return read_rows(self.settings.problems, check=rows.validate_problem, columns=("problem", "solution"))

    def validation_inputs(self) -> object:
        """Returns the cache key's inputs for checked rows: the settings, and the content of the file `problems`."""
        shared_problems = self._shared_problems if self.settings.problems else None
        return super().validation_inputs(), shared_problems

    def is_raw(self, row: Row) -> bool:
        """Returns whether `prepare` has to turn the row into training rows."""
        kind = rows.kind_of(row)
        if kind == "profile":
            return not self.settings.benchmark  # The benchmark takes a profile as it is.
        return kind != "training"

    async def prepare(self, row: Row, ctx: Context) -> list[Row]:
        """Returns a training row for each of the row's logged conversations, or for each of a profile's problems."""
        if not self.is_raw(row):
            ctx.count("already prepared")
            return [row]
        players = RolePlayers(ctx, self.settings, self.prompts)
        kind = rows.kind_of(row)
        if kind == "profile":
            pending_rows = [self._row_by_simulation(players, row, problem) for problem in row["problems"]]
        else:
            logs = row["generated_conversations"] if kind == "logs" else [row]
            pending_rows = [
                self._row_by_teacher(players, log["conversation"], log["full_conversation_log"]) for log in logs
            ]

        shared_columns = {}
        if row.get("i") is not None:  # `i` numbers the user. Rows with one `session_id` are held out together.
            shared_columns["session_id"] = f"user-{row['i']}"
        training_rows = []
        for result in await asyncio.gather(*pending_rows, return_exceptions=True):
            if isinstance(result, ModelFailure):
                cause = TOKEN_COUNT.sub("N tokens", str(result))  # Failures that differ in a length share a counter.
                ctx.count("failed")
                ctx.count(f"failed because {cause}")
            elif isinstance(result, BaseException):
                raise result
            else:
                training_rows.append(shared_columns | result)
        return training_rows

    async def _row_by_simulation(self, players: RolePlayers, user: Row, problem: Row) -> Row:
        """Simulates the user's conversation about a problem, and returns a training row for it."""
        session = await simulate_conversation(players, user, problem)
        return await self._row_by_teacher(players, session.conversation, session.log)

    async def _row_by_teacher(
        self, players: RolePlayers, conversation: Sequence[Message], log_entries: list[Row]
    ) -> Row:
        """Has the teacher write the gold notes for a conversation, and returns a training row with them.

        `log_entries` has the JSON of each turn of the conversation, which says whether the turn is a correction.
        """
        # The prompt asks for the notes so far to be updated, and there are none yet.
        prompt = reflection_prompt(self.prompts["reflection"], notes="", conversation=conversation)
        # The teacher is asked for all of the keys, and an answer that lacks any of them counts as a failed attempt.
        fields = await players.sample_json("teacher", prompt, REFLECTION_KEYS, required=REFLECTION_KEYS)
        reflection = {key: fields[key] for key in REFLECTION_KEYS}
        teachers_reply = {"role": "assistant", "content": json.dumps(reflection, ensure_ascii=False)}
        return {"messages": [*prompt, teachers_reply], rows.CORRECTIONS_COLUMN: rows.corrections_in(log_entries)}

    def preparation_inputs(self) -> object:
        """Returns all that the prepared rows depend on, which is part of the key under which they are cached."""
        settings = self.settings
        players_settings = []
        roles_sampling = []
        for role in ROLES:
            player = settings.resolve_alias(model_for_role(role, settings))
            players_settings.append(settings.models[player].model_dump(include=ANSWER_SETTINGS))
            roles_sampling.append(settings.models[role].sampling)
        simulation_settings = (settings.seed, settings.max_rounds, settings.max_field_characters)
        return players_settings, roles_sampling, simulation_settings, dict(self.prompts)

    def first_prompts(self, row: Row) -> dict[str, list[Message]]:
        if rows.kind_of(row) == "training":
            return {"policy": _prompt(row)}
        # Any other row's prompts have yet to be made, so only the instruction's length can be checked.
        return {"policy": reflection_prompt(self.prompts["reflection"], notes="", conversation=[])}

    def demonstrations(self, row: Row) -> dict[str, list[list[Message]]]:
        """Returns the conversation for SFT, in which the policy learns to write the teacher's reply."""
        return {"policy": [row["messages"]]}

    def frozen_models(self) -> list[str]:
        """Returns the models to start beside the policy. Any other, such as `stand_in`, starts on its first use."""
        grader = "judge" if self.settings.has_model("judge") else "encoder"
        roles_with_a_model = [role for role in ROLES if self.settings.has_model(role)]
        return [grader, *roles_with_a_model]

    def notes(self) -> list[str]:
        """Returns what to tell the user at the start. These notes have nothing to do with the policy's."""
        settings = self.settings
        notes = []
        if _is_shipped_with_the_task(str(settings.data.train)) and not settings.benchmark:
            notes.append("The authors' rows are not public, so these are synthetic. Set data.train to your own.")
        elif settings.problems and _is_shipped_with_the_task(settings.problems):
            notes.append("Any user's profile gets three synthetic problems. Set problems=FILE to your own.")
        if not settings.has_model("judge"):
            notes.append(
                f"There is no LLM judge: similarity to the gold notes ({settings.models['encoder'].path}) stands in "
                f"for it. In simulations, {settings.models['stand_in'].path} plays any part that has no model, and is "
                "too small to make sense. Set models.judge.url or models.judge.path for the published recipe."
            )
        return notes


def _prompt(training_row: Row) -> list[Message]:
    """Returns a training row's messages without the teacher's reply."""
    return training_row["messages"][:-1]


def _is_shipped_with_the_task(file: str) -> bool:
    return Path(file).parent == HERE.resolve()


async def _score_by_similarity(notes: str, gold_notes: str, ctx: Context) -> float:
    """Stands in for the judge. The score rises from 0 at `UNRELATED_COSINE` to `TOP_SCORE` at `ON_TARGET_COSINE`."""
    similarities = await ctx.scorer("encoder").similarity([notes], [gold_notes])
    cosine = similarities[0][0]
    share = (cosine - UNRELATED_COSINE) / (ON_TARGET_COSINE - UNRELATED_COSINE)
    return TOP_SCORE * min(max(share, 0.0), 1.0)
