import pytest

from raylrl import Reply
from raylrl.data.items import Item
from tests.support.local import job_of, local_worker
from tests.support.runs import tiny

ENVIRONMENTS = '''
from dataclasses import dataclass
from types import SimpleNamespace

import gymnasium
from pydantic import BaseModel


def lake():
    return gymnasium.make("FrozenLake-v1", desc=["SFG"], is_slippery=False)


class Say(BaseModel):
    message: str
    metadata: dict = {}


@dataclass
class Heard:
    echo: str
    done: bool = False


class Echo:
    """As an OpenEnv client is."""

    async def reset(self, **options):
        self.turns = 0
        return SimpleNamespace(observation=Heard("Say something."), reward=None, done=False)

    async def step(self, action: Say):
        self.turns += 1
        return SimpleNamespace(observation=Heard(action.message), reward=len(action.message), done=self.turns == 2)


class Sum:
    """As in TRL: its methods are tools."""

    def reset(self, start, **row):
        self.total = start
        return " Use the tool."

    def add(self, a: int, b: int) -> int:
        """Returns the sum."""
        self.total += 1
        return a + b


def calls(environments, **columns):
    return [environment.total for environment in environments]


def planned_steps(environments, trainer_state):
    return [trainer_state.max_steps] * len(environments)
'''


@pytest.fixture
def file(tmp_path):
    file = tmp_path / "environments.py"
    file.write_text(ENVIRONMENTS)
    return file


async def played(environment, *texts):
    """One trajectory with these turns, under this environment."""
    turns = []
    for text in texts:
        turns.append(Reply("policy", text, "stop", earlier=[*turns]))
    worker = local_worker(job_of(f"environment={environment}", "max_turns=4", task="environment"))
    return (await worker.score(Item("row", {"seed": 0}), {"policy": turns[-1:]}))["policy"][0]


async def test_a_real_gymnasium_environment_takes_numbers_and_says_which_are_no_action(file):
    reply = await played(f"{file}:lake", "I take 2.", "9", "Right, so 2", "never played")
    assert (reply.reward, reply.ending, len(reply.turns)) == (1, "answered", 3)


async def test_an_openenv_client_gets_its_own_type_of_action_and_rewards_add_up(file):
    reply = await played(f"{file}:Echo", "abc", '{"message": "de"}')
    assert (reply.reward, reply.ending, reply.turns[0].prompt[0]["content"]) == (5, "answered", "Say something.")


async def test_a_group_is_sampled_as_trajectories_that_begin_alike(llama):
    words = "environment=examples/guessing.py:Guessing", "max_turns=3", "batch.group_size=3", *tiny(llama)
    replies = (await local_worker(job_of(*words, task="environment")).rollout(Item("row", {"seed": 1}), "1-0")).replies
    assert len({reply.group for reply in replies}) == 1
    assert len({reply.turns[0].text for reply in replies}) == 3
    for reply in replies:
        if reply.ending != "answered":
            assert (reply.reward, len(reply.turns), reply.ending) == (0, 3, "turns")
        first_prompt = reply.turns[0].prompt_ids
        assert reply.prompt_ids[: len(first_prompt)] == first_prompt


async def test_trls_kind_has_its_methods_as_tools_and_reaches_the_reward(file, caller):
    words = f"environment={file}:Sum", f"reward={file}:calls", "batch.group_size=6", f"models.policy.path={caller}"
    worker = local_worker(job_of(*words, "max_turns=2", task="environment"))
    replies = (await worker.rollout(Item("row", {"prompt": "What is 1 + 2?", "start": 10}), "1-0")).replies
    assert [reply.reward for reply in replies] == [
        10 + reply.metrics["tool_calls"] - reply.metrics["tool_errors"] for reply in replies
    ]
    assert replies[0].turns[0].prompt[-1]["content"] == "What is 1 + 2? Use the tool."
    assert [tool["function"]["name"] for tool in replies[0].prompt[0]["tools"]] == ["add"]
    rewards = [reply.reward for reply in replies]
    for reply in replies:
        reply.reward = None
    again = await worker.score(Item("row", {"prompt": "What is 1 + 2?", "start": 10}), {"policy": replies})
    assert sorted(reply.reward for reply in again["policy"]) == sorted(rewards)
    assert max(rewards) > 10


async def test_a_reward_that_takes_environments_is_told_the_runs_steps(file, caller):
    words = f"environment={file}:Sum", f"reward={file}:planned_steps", f"models.policy.path={caller}"
    worker = local_worker(job_of(*words, "steps=7", "batch.group_size=2", "max_turns=1", task="environment"))
    episode = await worker.rollout(Item("row", {"prompt": "What is 1 + 2?", "start": 10}), "1-0")
    assert [reply.reward for reply in episode.replies] == [7, 7]


async def test_a_simulated_user_sees_the_roles_flipped_and_no_secret_of_the_policys(llama, judge):
    judge.script = lambda request: "Tea, please."
    words = f"models.customer.url={judge.url}", "batch.group_size=1", *tiny(llama)
    worker = local_worker(job_of(*words, task="examples/simulated_user.py"))
    (reply,) = (await worker.rollout(Item("row", {"seed": 0}), "1-0")).replies
    seen = [(message["role"], message["content"]) for message in judge.requests[-1]["messages"]]
    assert seen[2:] == [("assistant", "Hello, I would like to order."), ("user", reply.turns[0].text.strip())]
    assert "customer" in seen[0][1] and "waiter" not in str(seen)
    assert [message["role"] for message in reply.prompt] == ["system", "user", "assistant", "user"]
    assert reply.prompt[-1]["content"] == "Tea, please."
