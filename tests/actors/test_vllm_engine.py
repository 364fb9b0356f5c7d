"""How vLLM's failures reach the user."""

import os
from types import SimpleNamespace

import pytest

from raylrl.actors.vllm_engine import VllmEngine
from raylrl.config.models import Sampling
from raylrl.errors import ModelFailure
from raylrl.records import Request
from raylrl.sync import channel
from raylrl.sync.routes import LocalTransports
from tests.support.local import PLAIN_TASK, job_of, write_lines
from tests.support.messages import lines_naming, naming
from tests.support.runs import tiny

pytestmark = pytest.mark.vllm


@pytest.mark.usefixtures("cluster")
@pytest.mark.long
def test_an_engine_that_cannot_start_shows_its_own_error_once(raylrl, llama, tmp_path):
    rows = write_lines(tmp_path / "rows.jsonl", [{"messages": f"question {n}"} for n in range(8)])
    words = "models.policy.engine=vllm", "models.policy.engine_kwargs.kv_cache_memory_bytes=1000000"
    result = raylrl("run", f"task={PLAIN_TASK}", f"data.train={rows}", *tiny(llama), *words)
    assert result.status == 1, result.err
    assert len(lines_naming(result.err, "vLLM", "cannot start", "models.policy")) == 1, result.err
    assert "larger than the available KV cache memory" in result.err
    assert "start again" not in result.err


async def test_a_request_that_vllm_ends_with_an_error_is_a_failure_and_no_empty_reply(llama):
    async def run(prompt_ids, **parameters):
        return SimpleNamespace(outputs=[SimpleNamespace(finish_reason="error", token_ids=[], index=0)])

    engine = VllmEngine("policy", job_of(*tiny(llama)).settings, is_trained=False)
    engine._run = run
    with pytest.raises(ModelFailure, match=naming("policy", '"error"')):
        await engine.generate(Request([3, 4], 1, Sampling(), seed=0))


def test_a_worker_joins_the_broadcast_without_the_nccl_settings_that_vllm_pinned(monkeypatch):
    from vllm.utils import nccl

    from raylrl.actors import vllm_worker

    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(nccl, "_unpinned_env", None)
    monkeypatch.setattr(nccl, "_nccl_has_no_cache", lambda: True)
    monkeypatch.setattr(vllm_worker, "TRANSPORTS_OF_PROCESS", LocalTransports())
    monkeypatch.setattr(channel, "Channel", lambda *arguments: dict(os.environ))
    nccl.pin_nccl_env({"NCCL_MAX_NCHANNELS": "1"})
    worker = SimpleNamespace(rank=0, device=None)
    vllm_worker.WorkerExtension.raylrl_run_transport(worker, "broadcast", "join_as_receiver", [[], 1, 2, 1], {})
    environment_when_joining = vllm_worker.TRANSPORTS_OF_PROCESS.by_name["broadcast"].channel
    assert "NCCL_MAX_NCHANNELS" in os.environ.keys() - environment_when_joining.keys()
