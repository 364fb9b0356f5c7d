"""The task `text2chart`: a coder turns a chart's description into a program, and a describer turns it back into words.

Both policies are trained. The coder's reward is a reward model's score, plus a bonus or a penalty for whether its
program draws a chart. The describer's reward is how much of the original description it recovers, by BERTScore.

Before RL, the reward model learns to prefer each row's reference program to the coder's own. Each policy's reply
continues a prefill: fixed text that it is made to begin with. The task follows the Text2Chart paper (arXiv 2410.04064).
"""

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
from raylrl.tasks.text2chart.code import extract_program, reply_after_prefill

HERE = Path(__file__).parent
SYNTHETIC_ROWS = HERE / "charts.jsonl"
STDERR_CHARACTERS_KEPT = 1000


def _absolute_folder(name: str) -> str:
    """Returns the folder's absolute path, as rollout workers do not share the command's working directory."""
    folder = Path(name).expanduser().resolve()
    if not folder.is_dir():
        raise ValueError(f"{folder} is no folder")
    return str(folder)


class RewardSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    execution: NonNegativeFloat = 0.1
    """The coder is the policy that writes a plotting program. This amount is added to its reward if the program draws a
    figure with data on it, and subtracted if not. At 0, programs are not run in training."""
    recall_scale: float = 10.0
    """The describer is the policy that describes the coder's program. Its reward is `recall_scale * (recall -
    recall_offset)`, where recall is how much of the row's description it recovers, by BERTScore."""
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
    # `Place` and `Encoding` are strings: a path, and the name of a text encoding.
    table_folder: Annotated[Place, AfterValidator(_absolute_folder)] | None = None
    """The folder in which to look for a row's table, if the row does not hold the table itself."""
    table_encoding: Encoding = "utf-8"
    """The text encoding of the tables in table_folder, such as cp1252. A file's byte-order mark overrides it."""


class Text2Chart(Task):
    settings_type = Text2ChartSettings
    settings: Text2ChartSettings
    columns = (*rows.TEXT_FIELDS, "plot-type")
    policies = ("coder", "describer")
    judges = ()  # The task calls no frozen language model.
    scorers = ("reward", "encoder")  # The models that score or embed a text, and sample nothing.
    reward_model = "reward"  # The scorer that is trained on `preferences` before RL.
    uses_sandbox = True
    prompt_folder = HERE / "prompts"  # Each NAME.txt in it becomes `self.prompts[NAME]`.
    profile_file = HERE / "profiles.yaml"  # The task's default settings for each kind of hardware.

    async def rollout(self, row: Row, ctx: Context) -> list[Reply]:
        """Has the coder write a group of programs, and the describer describe each. Returns both policies' replies."""
        programs = await self._write_programs(row, ctx, count=ctx.group_size)
        codes = [program.info["code"] for program in programs]
        must_run = bool(self.settings.reward.execution)
        descriptions, _ = await asyncio.gather(
            self._describe(codes, row, ctx),
            self._reward_programs(programs, row, ctx, must_run=must_run),
        )
        for description, program in zip(descriptions, programs, strict=True):
            description.parent = program.id  # This records which program the description is of.
            # The descriptions have different prompts but one reference, so they form one group for the advantages. A
            # group never spans two models, so they can reuse the id of the programs' group.
            description.group = program.group
        return [*programs, *descriptions]

    async def _write_programs(self, row: Row, ctx: Context, count: int) -> list[Reply]:
        """Returns `count` replies of the coder, each with its extracted program in `info["code"]`."""
        programs = await ctx.model("coder").sample(self._prompt("coder", row["description"]), n=count)
        for program in programs:
            program.info["code"] = extract_program(program.prefill, _after_prefill(program))
        return programs

    async def _reward_programs(self, programs: list[Reply], row: Row, ctx: Context, *, must_run: bool) -> None:
        """Sets each program's reward: the reward model's score, if that is trained, plus any reward for execution."""
        texts = [_for_reward_model(program.info["code"]) for program in programs]
        model_scores = await ctx.scorer("reward").score(texts)  # None until the reward model has been trained.
        if must_run:
            await asyncio.gather(*(self._run_program(program, row, ctx) for program in programs))

        execution_reward = self.settings.reward.execution
        for index, program in enumerate(programs):
            reward_parts = {}
            if model_scores is not None:
                reward_parts["reward_model"] = model_scores[index]
            was_run = "drew" in program.metrics
            if execution_reward and was_run:
                reward_parts["execution_reward"] = execution_reward if program.metrics["drew"] else -execution_reward
            program.metrics |= reward_parts

            lacks_execution_reward = bool(execution_reward) and not was_run
            if reward_parts and not lacks_execution_reward:
                program.reward = sum(reward_parts.values())
            else:  # With a part missing, the sum would not be comparable, so the program is left unscored.
                program.reward = None

    async def _run_program(self, program: Reply, row: Row, ctx: Context) -> None:
        """Runs a program in the sandbox, and records on the reply whether it failed and what it drew."""
        try:
            files = rows.table_files(row, self.settings.table_folder, self.settings.table_encoding)
            execution = await ctx.sandbox.run(program.info["code"], files)
        except SandboxFailure as failure:  # The fault is not the program's, so it is not trained on.
            ctx.count("sandbox/failures")
            program.dropped = f"not run: {failure}"
            program.info["status"] = program.dropped
            return
        program.metrics["error_ratio"] = execution.status != "ok"  # Its mean is the share of programs that fail.
        program.metrics["drew"] = bool(execution.figures)  # These are PNG images of the plots that have data on them.
        program.info["status"] = execution.status
        program.info["stderr"] = execution.stderr[-STDERR_CHARACTERS_KEPT:]
        if execution.figures:
            program.info["chart.png"] = execution.figures[0]  # Bytes in `info` are saved as a file with the samples.

    async def _describe(self, codes: list[str], row: Row, ctx: Context) -> list[Reply]:
        """Returns the describer's reply to each program, rewarded for its recall of the row's own description."""
        describer = ctx.model("describer")
        requests = [describer.sample(self._prompt("describer", code)) for code in codes]
        descriptions = [description for (description,) in await asyncio.gather(*requests)]

        reward_settings = self.settings.reward
        texts = [_after_prefill(description) for description in descriptions]
        references = [row["description"]] * len(descriptions)
        scores = await ctx.scorer("encoder").bertscore(texts, references, layer=reward_settings.bertscore_layer)
        for description, score in zip(descriptions, scores, strict=True):
            description.metrics["bertscore_recall"] = score.recall
            description.metrics["bertscore"] = score.f1
            description.info["reference"] = row["description"]
            description.reward = reward_settings.recall_scale * (score.recall - reward_settings.recall_offset)
        return descriptions

    def _prompt(self, policy: str, text: str) -> list[Message]:
        """Returns the prompt of "coder" or "describer": its instruction and `text`, and then any prefill."""
        prompt: list[Message] = [{"role": "user", "content": f"{self.prompts[policy]}\n\n{text}"}]
        prefill = self.prompts[f"{policy}_prefill"]
        if prefill:
            prompt.append({"role": "prefill", "content": prefill})
        return prompt

    def demonstrations(self, row: Row) -> dict[str, list[list[Message]]]:
        """Returns SFT conversations: the reference program for the coder, and the description for the describer."""
        if not row.get("code"):
            return {}
        code = extract_program(prefill="", text=row["code"])
        # The coder's answer is only what it would write after its prefill to give this program.
        coder_answer = {"role": "assistant", "content": reply_after_prefill(self.prompts["coder_prefill"], code)}
        # The space separates the description from the describer's prefill.
        describer_answer = {"role": "assistant", "content": f" {row['description'].strip()}"}
        return {
            "coder": [[*self._prompt("coder", row["description"]), coder_answer]],
            "describer": [[*self._prompt("describer", code), describer_answer]],
        }

    async def preferences(self, row: Row, ctx: Context) -> list[tuple[str, str]]:
        """Returns pairs for the reward model, in which the reference program is chosen over one of the coder's."""
        if not row.get("code"):
            return []
        # The reference is rewritten to begin with the prefill, as every sampled program does. Otherwise, the reward
        # model could tell the two apart by the order of their imports alone.
        prefill = self.prompts["coder_prefill"]
        reference = extract_program(prefill="", text=row["code"])
        reference_as_sampled = extract_program(prefill, reply_after_prefill(prefill, reference))
        chosen = _for_reward_model(reference_as_sampled)
        programs = await self._write_programs(row, ctx, count=self.settings.pairs_per_row)
        return [(chosen, _for_reward_model(program.info["code"])) for program in programs]

    async def evaluate(self, row: Row, ctx: Context) -> list[Reply]:
        """Scores both policies as in training, always runs the programs, and adds the paper's similarity metrics.

        The describer gets the reference program, if the row has one, so that its metrics do not depend on the coder.
        """
        reference = extract_program(prefill="", text=row["code"]) if row.get("code") else None
        # With a reference, the describer need not wait for the coder, so the two sample at the same time.
        pending_programs = asyncio.ensure_future(self._write_programs(row, ctx, count=ctx.group_size))
        if reference:
            codes_to_describe = [reference] * ctx.group_size
        else:
            codes_to_describe = [program.info["code"] for program in await pending_programs]
        programs, descriptions = await asyncio.gather(pending_programs, self._describe(codes_to_describe, row, ctx))
        await self._reward_programs(programs, row, ctx, must_run=True)

        if reference:
            for program in programs:
                program.metrics |= evaluation.code_similarities(program.info["code"], reference)
        for description in descriptions:
            description.metrics |= evaluation.description_similarities(_after_prefill(description), row["description"])
        return [*programs, *descriptions]

    def summarize(self, results: Sequence[Episode]) -> dict[str, float]:
        return super().summarize(results) | evaluation.error_ratios(results)

    def validate(self, row: Row) -> Row:
        return rows.validate_row(row)

    def first_prompts(self, row: Row) -> dict[str, list[Message]]:
        return {"coder": self._prompt("coder", row["description"])}

    def asked_in(self, row: Row) -> object:
        """Returns what identifies the row. Rows with the same description count as the same row."""
        return str(row["description"])

    def is_raw(self, row: Row) -> bool:
        """Returns whether the setting `data_type` excludes the row.

        If any row is *raw*, raylrl first passes every row of its data set through `prepare`, which here drops raw rows.
        """
        return self.settings.data_type is not None and row.get("data-type") != self.settings.data_type

    async def prepare(self, row: Row, ctx: Context) -> list[Row]:
        if self.is_raw(row):
            ctx.count("dropped for its data-type")
            return []
        return [row]

    def preparation_inputs(self) -> object:
        """Returns all that the prepared rows depend on, which is part of the key under which they are cached."""
        return self.settings.data_type

    def notes(self) -> list[str]:
        """Returns what to tell the user at the start."""
        settings = self.settings
        if settings.replies:  # `raylrl score` is grading a file of replies, so nothing is sampled.
            return []
        notes = []
        if settings.data.train == str(SYNTHETIC_ROWS.resolve()):
            notes.append("The rows are small and synthetic. For the published ones, see docs/text2chart.md.")
        if settings.eval.sampling.temperature == 1:
            notes.append("Evaluation is eased: it samples at temperature 1, where the published one uses 0.1.")
        return notes


def _after_prefill(reply: Reply) -> str:
    """Returns what the model wrote, without its prefill and without any reasoning.

    A prefill is taken to begin the answer, even if the chat template has opened the model's reasoning before it.
    Without a prefill, `reply.answer` is the text after any reasoning.
    """
    return without_reasoning(reply.text) if reply.prefill else reply.answer


def _for_reward_model(code: str) -> str:
    """Returns a program as the text that the reward model scores."""
    return f"Code:\n{code}\n"
