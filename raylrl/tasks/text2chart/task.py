"""The coder turns a chart's description into a program, and the describer turns that program back into words."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, NonNegativeFloat, NonNegativeInt, PositiveInt

from raylrl import (
    Context,
    Encoding,
    Episode,
    Message,
    Place,
    Reply,
    Row,
    SandboxFailure,
    Settings,
    Task,
    without_reasoning,
)
from raylrl.tasks.text2chart import evaluation, rows
from raylrl.tasks.text2chart.code import continuation, extract_program

HERE = Path(__file__).parent
SYNTHETIC_ROWS = HERE / "charts.jsonl"
STDERR_KEPT = 1000


def _absolute_folder(name: str) -> str:
    """Rollout workers do not share the driver's working directory."""
    folder = Path(name).expanduser().resolve()
    if not folder.is_dir():
        raise ValueError(f"{folder} is no folder")
    return str(folder)


class RewardSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    execution: NonNegativeFloat = 0.1
    """The amount added to the coder's reward if its program draws a figure with data on it, and subtracted if it does
    not. At 0, programs are not run in training."""
    recall_scale: float = 10.0
    """The scale of the describer's reward, which is recall_scale * (BERTScore recall - recall_offset)."""
    recall_offset: float = 0.65
    """The BERTScore recall at which the describer's reward is zero."""
    bertscore_layer: NonNegativeInt = 5
    """The layer of models.encoder whose embeddings BERTScore compares."""


class Text2ChartSettings(Settings):
    reward: RewardSettings = RewardSettings()
    pairs_per_row: PositiveInt = 1
    """How many programs are sampled for each row to train the reward model, which learns to rank each below the row's
    reference program."""
    data_type: str | None = None
    """If set, only the rows whose `data-type` column has this value are used."""
    table_folder: Annotated[Place, AfterValidator(_absolute_folder)] | None = None
    """The folder in which to look for a row's table, if the row does not hold the table itself."""
    table_encoding: Encoding = "utf-8"
    """The text encoding of the tables in table_folder, such as cp1252. A file's byte-order mark overrides it."""


class Text2Chart(Task):
    settings_type = Text2ChartSettings
    columns = (*rows.TEXT_FIELDS, "plot-type")
    settings: Text2ChartSettings
    policies = ("coder", "describer")
    judges = ()
    scorers = ("reward", "encoder")
    reward_model = "reward"
    uses_sandbox = True
    prompt_folder = HERE / "prompts"
    profile_file = HERE / "profiles.yaml"

    async def rollout(self, row: Row, ctx: Context) -> list[Reply]:
        programs = await self._write(row, ctx, ctx.group_size)
        descriptions, _ = await asyncio.gather(
            self._describe([it.info["code"] for it in programs], row, ctx),
            self._reward_programs(programs, row, ctx, must_run=bool(self.settings.reward.execution)),
        )
        for description, program in zip(descriptions, programs, strict=True):
            description.parent, description.group = program.id, program.group  # One reference, so one baseline.
        return [*programs, *descriptions]

    async def _write(self, row: Row, ctx: Context, count: int) -> list[Reply]:
        programs = await ctx.model("coder").sample(self._prompt("coder", row["description"]), n=count)
        for reply in programs:
            reply.info["code"] = extract_program(reply.prefill, _after_prefill(reply))
        return programs

    async def _reward_programs(self, programs: list[Reply], row: Row, ctx: Context, *, must_run: bool) -> None:
        scores = await ctx.scorer("reward").score([_for_reward_model(it.info["code"]) for it in programs])
        if must_run:
            await asyncio.gather(*(self._run(reply, row, ctx) for reply in programs))
        size = self.settings.reward.execution
        for index, reply in enumerate(programs):
            parts = {} if scores is None else {"reward_model": scores[index]}
            if size and "drew" in reply.metrics:
                parts["execution_reward"] = size if reply.metrics["drew"] else -size
            reply.metrics |= parts
            reply.reward = sum(parts.values()) if parts and (not size or "execution_reward" in parts) else None

    async def _run(self, reply: Reply, row: Row, ctx: Context) -> None:
        try:
            result = await ctx.sandbox.run(
                reply.info["code"], rows.tables(row, self.settings.table_folder, self.settings.table_encoding)
            )
        except SandboxFailure as failure:
            ctx.count("sandbox/failures")
            reply.dropped = reply.info["status"] = f"not run: {failure}"
            return
        reply.metrics |= {"error_ratio": result.status != "ok", "drew": bool(result.figures)}
        reply.info |= {"status": result.status, "stderr": result.stderr[-STDERR_KEPT:]}
        if result.figures:
            reply.info["chart.png"] = result.figures[0]

    async def _describe(self, programs: list[str], row: Row, ctx: Context) -> list[Reply]:
        prompts = (self._prompt("describer", code) for code in programs)
        descriptions = [it for (it,) in await asyncio.gather(*map(ctx.model("describer").sample, prompts))]
        reward = self.settings.reward
        texts = [_after_prefill(reply) for reply in descriptions]
        scores = await ctx.scorer("encoder").bertscore(
            texts, [row["description"]] * len(descriptions), layer=reward.bertscore_layer
        )
        for reply, score in zip(descriptions, scores, strict=True):
            reply.metrics |= {"bertscore_recall": score.recall, "bertscore": score.f1}
            reply.info["reference"] = row["description"]
            reply.reward = reward.recall_scale * (score.recall - reward.recall_offset)
        return descriptions

    def _prompt(self, policy: str, text: str) -> list[Message]:
        request = {"role": "user", "content": f"{self.prompts[policy]}\n\n{text}"}
        prefill = self.prompts[f"{policy}_prefill"]
        return [request, {"role": "prefill", "content": prefill}] if prefill else [request]

    def demonstrations(self, row: Row) -> dict[str, list[list[Message]]]:
        if not row.get("code"):
            return {}
        code = extract_program("", row["code"])
        turns = {
            "coder": (row["description"], continuation(self.prompts["coder_prefill"], code)),
            "describer": (code, f" {row['description'].strip()}"),
        }
        return {
            policy: [[*self._prompt(policy, given), {"role": "assistant", "content": wanted}]]
            for policy, (given, wanted) in turns.items()
        }

    async def preferences(self, row: Row, ctx: Context) -> list[tuple[str, str]]:
        if not row.get("code"):
            return []
        # In the form that a sample would have, or the order of the imports alone would tell the two apart.
        prefill = self.prompts["coder_prefill"]
        reference = extract_program(prefill, continuation(prefill, extract_program("", row["code"])))
        programs = await self._write(row, ctx, self.settings.pairs_per_row)
        return [(_for_reward_model(reference), _for_reward_model(it.info["code"])) for it in programs]

    async def evaluate(self, row: Row, ctx: Context) -> list[Reply]:
        """The describer gets the reference program, if there is one, so its figures do not depend on the coder."""
        reference = extract_program("", row["code"]) if row.get("code") else None
        writing = asyncio.ensure_future(self._write(row, ctx, ctx.group_size))
        given = [reference] * ctx.group_size if reference else [it.info["code"] for it in await writing]
        programs, descriptions = await asyncio.gather(writing, self._describe(given, row, ctx))
        await self._reward_programs(programs, row, ctx, must_run=True)
        for reply in programs:
            reply.metrics |= evaluation.code_similarities(reply.info["code"], reference) if reference else {}
        for reply in descriptions:
            reply.metrics |= evaluation.description_similarities(_after_prefill(reply), row["description"])
        return [*programs, *descriptions]

    def summarize(self, results: Sequence[Episode]) -> dict[str, float]:
        return super().summarize(results) | evaluation.error_ratios(results)

    def validate(self, row: Row) -> Row:
        return rows.validated(row)

    def first_prompts(self, row: Row) -> dict[str, list[Message]]:
        return {"coder": self._prompt("coder", row["description"])}

    def asked_in(self, row: Row) -> object:
        return str(row["description"])

    def is_raw(self, row: Row) -> bool:
        return self.settings.data_type is not None and row.get("data-type") != self.settings.data_type

    async def prepare(self, row: Row, ctx: Context) -> list[Row]:
        if self.is_raw(row):
            ctx.count("dropped for its data-type")
            return []
        return [row]

    def preparation_inputs(self) -> object:
        return self.settings.data_type

    def notes(self) -> list[str]:
        settings, notes = self.settings, []
        if settings.data.train == str(SYNTHETIC_ROWS.resolve()) and not settings.replies:
            notes.append("The rows are small and synthetic. For the published ones, see docs/text2chart.md.")
        if settings.eval.sampling.temperature == 1 and not settings.replies:
            notes.append("Evaluation is eased: it samples at temperature 1, where the published one uses 0.1.")
        return notes


def _after_prefill(reply: Reply) -> str:
    """What the model wrote, less its reasoning. The prefills begin the answer, whatever the template has opened."""
    return without_reasoning(reply.text) if reply.prefill else reply.answer


def _for_reward_model(code: str) -> str:
    return f"Code:\n{code}\n"
