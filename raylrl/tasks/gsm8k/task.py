"""A reply earns 1 if its final answer is right, and else 0."""

import asyncio
import re
from pathlib import Path

from raylrl import Context, Message, Reply, Row, SandboxFailure, Task, as_messages
from raylrl.tasks.gsm8k.checking import is_correct, is_marked

HERE = Path(__file__).parent
NUMBER = re.compile(r"-?[0-9]+([./][0-9]+)?")


class Gsm8k(Task):
    judges = ()
    prompt_folder = HERE / "prompts"
    profile_file = HERE / "profiles.yaml"
    columns = ("question", "answer", "system")

    async def rollout(self, row: Row, ctx: Context) -> list[Reply]:
        replies = await ctx.model("policy").sample(self.first_prompts(row)["policy"], n=ctx.group_size)
        await asyncio.gather(*(_check(reply, _final_answer(row), ctx) for reply in replies))
        return replies

    def first_prompts(self, row: Row) -> dict[str, list[Message]]:
        request = f"{row['question']}\n\n{self.prompts['instruction']}"
        return {"policy": _asking(request, row)}

    def validate(self, row: Row) -> Row:
        if not isinstance(row["question"], str) or not row["question"].strip():
            raise ValueError(f"question is {row['question']!r:.60}; expected text")
        if not NUMBER.fullmatch(_final_answer(row)):
            raise ValueError('answer must be a number, or end with "#### NUMBER"')
        return row

    def asked_in(self, row: Row) -> object:
        return _asking(row["question"], row)


def _asking(request: str, row: Row) -> list[Message]:
    system = [{"role": "system", "content": row["system"]}] if row.get("system") else []
    return as_messages([*system, {"role": "user", "content": request}])


def _final_answer(row: Row) -> str:
    return re.sub(r"[\s,$]", "", str(row["answer"]).rpartition("####")[2])


async def _check(reply: Reply, answer: str, ctx: Context) -> None:
    # The last number of a reply that was cut off is no answer, unless it is marked as one.
    has_answer = not reply.truncated or is_marked(reply.answer)
    try:
        reply.reward = reply.metrics["accuracy"] = has_answer and await ctx.call(is_correct, reply.answer, answer)
    except SandboxFailure:
        reply.failure, reply.metrics["accuracy"] = "timeout", 0
