"""An engine and a learner that do no arithmetic. They are real Ray actors, and get the real messages."""

import asyncio
import random

import ray

from raylrl.records import SAMPLER_LOGPROBS, Completion, TokenSequence
from raylrl.sync.layout import WeightLayout


class ScriptedEngine:
    """With `engine_kwargs.scheduler_delay_s`, it takes one group at a time, for that long."""

    def __init__(self, name, settings, is_trained):
        self._delay_s = settings.models[name].engine_kwargs.get("scheduler_delay_s", 0)
        self._version, self._free_at = 0, 0.0
        self._tokens = random.choices(range(100, 40_000), k=2**16)

    async def generate(self, request):
        if self._delay_s:
            now = asyncio.get_running_loop().time()
            self._free_at = max(self._free_at, now) + self._delay_s
            await asyncio.sleep(self._free_at - now)
        count = request.sampling.max_tokens
        starts = (random.randrange(len(self._tokens) - count) for _ in range(request.n))
        return [
            Completion(
                "length",
                TokenSequence(self._tokens[it : it + count], {SAMPLER_LOGPROBS: [-1.5] * count}, [self._version], [0]),
            )
            for it in starts
        ]

    async def receive(self, version, delivery):
        self._version = version

    async def verify(self, *arguments):
        return 0.0

    async def start(self, *arguments):
        pass

    begin_sync = run_transport = start


@ray.remote(num_cpus=0)
class ScriptedWorker:
    def serve(self, mailbox):
        context, answer = ray.get_runtime_context(), []
        ray.get(mailbox.register.remote(context.current_actor, context.get_node_id()))
        while (command := ray.get(mailbox.exchange.remote(0, answer)))[0] != "stop":
            answer = {"layout": WeightLayout("float32", []), "run_transport": "nothing"}.get(command[0])
            if command[0] == "step":
                answer = {"tokens_trained": sum(it.trained_tokens for it in ray.get(command[1][0]).examples)}
