"""An engine and a learner's worker that do no arithmetic. They are real Ray actors, and get the real messages.

They stand in for `raylrl.actors.engine.Engine` and for `raylrl.learner.worker.serve`, in `scripted_run.py`.
"""

import asyncio
import random

import ray

from raylrl.records import SAMPLER_LOGPROBS, Completion, TokenSequence
from raylrl.sync.layout import WeightLayout

TOKEN_IDS = range(100, 40_000)  # Ordinary tokens of SmolLM2, whose special tokens come first.
STOCK_TOKENS = 2**16
LOGPROB = -1.5


class ScriptedEngine:
    """Answers at once with random tokens. With `engine_kwargs.scheduler_delay_s`, each group takes it that long."""

    def __init__(self, name, settings, is_trained):
        self._seconds_per_group = settings.models[name].engine_kwargs.get("scheduler_delay_s", 0)
        self._busy_until = 0.0
        self._version = 0
        # Replies are slices of this stock, which costs far less than drawing each token.
        self._stock_ids = random.choices(TOKEN_IDS, k=STOCK_TOKENS)

    async def start(self, *arguments):
        pass

    async def generate(self, request):
        if self._seconds_per_group:  # The engine works on one group at a time.
            now = asyncio.get_running_loop().time()
            self._busy_until = max(self._busy_until, now) + self._seconds_per_group
            await asyncio.sleep(self._busy_until - now)
        return [self._random_completion(request.sampling.max_tokens) for _ in range(request.n)]

    def _random_completion(self, length):
        start = random.randrange(STOCK_TOKENS - length)
        tokens = TokenSequence(
            ids=self._stock_ids[start : start + length],
            arrays={SAMPLER_LOGPROBS: [LOGPROB] * length},
            versions=[self._version],
            version_starts=[0],
        )
        return Completion(finish_reason="length", tokens=tokens)

    # A weight sync calls the methods below.

    async def begin_sync(self, layout):
        pass

    async def run_transport(self, call):
        pass

    async def receive(self, version, delivery):
        self._version = version

    async def verify(self, expected, max_gap):
        """Returns the gap between this engine's log-probs and the learner's."""
        return 0.0


@ray.remote(num_cpus=0)
class ScriptedWorker:
    """The only worker of a learner that has no weights."""

    def serve(self, mailbox):
        """Answers the driver's commands, which come through the `mailbox` actor, until it is told to stop."""
        ray_context = ray.get_runtime_context()
        ray.get(mailbox.register.remote(ray_context.current_actor, ray_context.get_node_id()))
        rank = 0
        answer = []  # A learner's first answer is its list of notes for the user.
        while True:
            command, arguments = ray.get(mailbox.answer_and_wait_for_command.remote(rank, answer))
            if command == "stop":
                return
            answer = _answer_to(command, arguments)


def _answer_to(command, arguments):
    """Returns the least that the driver accepts as a learner's answer to the command."""
    if command == "step":
        batch = ray.get(arguments[0])
        return {"tokens_trained": sum(example.trained_tokens for example in batch.examples)}
    if command == "weight_layout":
        return WeightLayout("float32", [])
    if command == "run_transport":
        return "nothing"
    return None
