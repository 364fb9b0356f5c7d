"""Two policies answer the same question, and share a reward if their replies end in the same two letters.

raylrl run task=examples/rhyme.py data.train=examples/questions.jsonl
"""

from raylrl import Task, joint_rollout


class Rhyme(Task):
    policies = ("first", "second")

    async def rollout(self, row, ctx):
        async def score(action):
            """Sets the shared reward of one joint action, which holds one reply of each policy."""
            endings = {reply.text.rstrip(" .!?")[-2:] for reply in action.replies.values()}
            action.reward = float(len(endings) == 1)

        prompts = {"first": row["messages"], "second": row["messages"]}
        return await joint_rollout(ctx, prompts, score, joint_mode="cross")
