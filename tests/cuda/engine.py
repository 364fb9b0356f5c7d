"""What the tests call on the stand-in to try a vLLM engine alone. The calling process plays the learner."""

import asyncio
import os
from dataclasses import dataclass

import torch

from raylrl.actors.vllm_engine import VllmEngine
from raylrl.records import Request
from raylrl.sync.ipc import IpcTransport
from raylrl.sync.layout import WeightLayout, WeightProbe
from raylrl.sync.messages import Delivery, TransportCall
from raylrl.sync.object_store import ObjectStoreTransport
from raylrl.sync.shared_buffer import send_through_buffer
from raylrl.sync.tensors import checksum
from tests.cuda.stand_in.ledger import GB, Ledger

PROBE_IDS = list(range(3, 30))


@dataclass
class Trial:
    replies: int = 0
    asleep_gb: float | None = None
    """Only if it takes turns."""


def try_engine(settings, name, prompts=4):
    """Starts the engine, gives a policy's new weights, and samples a group for each of `prompts` long prompts."""
    return asyncio.run(_try_engine(settings, name, prompts))


async def _try_engine(settings, name, prompts):
    engine = VllmEngine(name, settings, is_trained=name == "policy")
    trial = Trial()
    await engine.start()
    os.environ["STAND_IN_ROLE"] = "the test"
    try:
        if engine.takes_turns:
            await engine.sleep()
            accounts = Ledger.read(os.environ["STAND_IN_LEDGER"]).accounts(f"{name} engines")
            trial.asleep_gb = sum(account.held_bytes[0] for account in accounts) / GB
        if engine.is_trained:
            await sync(engine, settings)
        await engine.wake()

        sampling = engine.settings.sampling
        requests = []
        for number in range(prompts):
            prompt = [3 + number] * ((engine.chat.max_length - sampling.max_tokens) * (number + 1) // prompts)
            requests.append(Request(prompt, settings.batch.group_size, sampling, seed=number))
        for completions in await asyncio.gather(*map(engine.generate, requests)):
            trial.replies += len(completions)
    finally:
        engine.stop()
    return trial


async def sync(engine, settings):
    """An adapter comes as from Ray's object store, and all weights come by IPC."""
    layout = WeightLayout.from_shapes(engine._trained_shapes, engine.dtype, int(settings.sync.bucket_mb * 2**20))
    await engine.begin_sync(layout)
    await engine.wake(only_weights=True)
    if engine.lora_config:
        buckets = [
            torch.zeros(elements, dtype=engine.dtype).view(torch.uint8).numpy()
            for elements in layout.elements_per_bucket
        ]
        stored = [asyncio.sleep(0, bucket) for bucket in buckets]
        await engine.receive(1, Delivery(ObjectStoreTransport.name, layout, stored))
    else:
        sending = []
        addresses = await engine.run_transport(TransportCall.from_method(IpcTransport().listen))
        for card, address in enumerate(addresses):
            sending.append(asyncio.to_thread(send_zeros, address, layout, torch.device("cuda", card)))
        await asyncio.gather(*sending, engine.receive(1, Delivery(IpcTransport.name, layout)))
    await engine.wake()
    checksums = dict.fromkeys(engine._trained_shapes, checksum(torch.zeros(2)))
    await engine.verify(WeightProbe(PROBE_IDS, [0.0] * (len(PROBE_IDS) - 1), checksums, checksums), max_gap=None)


def send_zeros(address, layout, device):
    """They come from the host, so that the test takes no more of the card than the buffer."""
    torch.cuda.set_device(device)
    buckets = (torch.empty(elements, dtype=getattr(torch, layout.dtype)) for elements in layout.elements_per_bucket)
    send_through_buffer([address], layout, buckets, device)
