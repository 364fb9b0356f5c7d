"""Two policies share a reward: raylrl run task=examples/rhyme.py data.train=examples/questions.jsonl"""

from raylrl import Task, joint_rollout


class Rhyme(Task):
    policies = ("first", "second")

    async def rollout(self, row, ctx):
        async def score(action):
            endings = {reply.text.rstrip(" .!?")[-2:] for reply in action.replies.values()}
            action.reward = float(len(endings) == 1)

        return await joint_rollout(ctx, dict.fromkeys(self.policies, row["messages"]), score, joint_mode="cross")
