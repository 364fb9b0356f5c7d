"""The task `gsm8k`: the policy solves a word problem, and earns 1 if its final answer is right, and otherwise 0.

A row has a `question`, an `answer`, and perhaps a `system` message. This is the smallest built-in task, and a good one
to copy.

A reply's `answer` is its text without any reasoning.
"""

import asyncio
import re
from pathlib import Path

from raylrl import Context, Message, Reply, Row, SandboxFailure, Task, as_messages
from raylrl.tasks.gsm8k.checking import has_marked_answer, is_correct

HERE = Path(__file__).parent
NUMBER = re.compile(r"-?[0-9]+([./][0-9]+)?")  # Such as -3, 2.5 or 1/2.
NUMBER_DECORATION = re.compile(r"[\s,$]")  # What is dropped from "$ 1,000".


class Gsm8k(Task):
    judges = ()  # The task calls no model but the policy.
    prompt_folder = HERE / "prompts"  # Each NAME.txt in it becomes `self.prompts[NAME]`.
    profile_file = HERE / "profiles.yaml"  # The task's default settings for each kind of hardware.
    columns = ("question", "answer", "system")

    async def rollout(self, row: Row, ctx: Context) -> list[Reply]:
        """Samples a group of solutions, and checks each one's answer."""
        prompt = self.first_prompts(row)["policy"]
        replies = await ctx.model("policy").sample(prompt, n=ctx.group_size)
        right_answer = _final_answer(row)
        await asyncio.gather(*(_set_reward(reply, right_answer, ctx) for reply in replies))
        return replies

    def first_prompts(self, row: Row) -> dict[str, list[Message]]:
        request = f"{row['question']}\n\n{self.prompts['instruction']}"
        return {"policy": _conversation(request, row)}

    def validate(self, row: Row) -> Row:
        question = row["question"]
        if not isinstance(question, str) or not question.strip():
            raise ValueError(f"question is {question!r:.60}; expected text")
        if not NUMBER.fullmatch(_final_answer(row)):
            raise ValueError('answer must be a number, or end with "#### NUMBER"')
        return row

    def asked_in(self, row: Row) -> object:
        """Returns what raylrl recognises the row by, as when it chooses the rows to hold out for evaluation.

        The task's instruction is left out, so that a row is still the same row after the instruction is edited.
        """
        return _conversation(row["question"], row)


def _conversation(request: str, row: Row) -> list[Message]:
    """Returns `request` as a user's message, after the row's system message if it has one."""
    messages = []
    if row.get("system"):
        messages.append({"role": "system", "content": row["system"]})
    messages.append({"role": "user", "content": request})
    return as_messages(messages)  # This checks the messages, and turns any form of content into text.


def _final_answer(row: Row) -> str:
    """Returns the number in the row's `answer`, which is either that number, or a solution that ends in "#### 42"."""
    _, _, after_last_mark = str(row["answer"]).rpartition("####")
    return NUMBER_DECORATION.sub("", after_last_mark)


async def _set_reward(reply: Reply, right_answer: str, ctx: Context) -> None:
    # The last number of a reply that was cut off is not its answer, unless \boxed{} or "####" marks it.
    if reply.truncated and not has_marked_answer(reply.answer):
        is_right = False
    else:
        try:
            # The check runs in another process, which is killed if it takes too long.
            is_right = await ctx.call(is_correct, reply.answer, right_answer)
        except SandboxFailure:  # The check had to be killed. A reply with a `failure` ranks last in its group.
            reply.failure = "timeout"
            reply.metrics["accuracy"] = 0
            return
    reply.reward = is_right
    reply.metrics["accuracy"] = is_right
