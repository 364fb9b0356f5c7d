"""The client of a remote model, against a real `vllm serve` on loopback. Random weights show what holds the form."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest

from raylrl import Rubric
from tests.support.local import context_of, replies_of

pytestmark = pytest.mark.vllm
RUBRICS = Rubric("Judge.", {"score": (0, 3)}), Rubric("Judge.", {"a": (0, 1)}, step=0.5, form="tags")


@pytest.fixture(scope="module")
def url(llama, tmp_path_factory):
    # The command looks up the version of "vllm", and the CPU build goes by another name.
    metadata = tmp_path_factory.mktemp("path") / "vllm-0.32.0.dist-info/METADATA"
    metadata.parent.mkdir()
    metadata.write_text("Name: vllm\nVersion: 0.32.0+cpu\n")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} --dtype float32 --enforce-eager --kv-cache-memory-bytes 64000000"
    command = [Path(sys.executable).with_name("vllm"), "serve", llama, *options.split(), "--max-model-len", "8192"]
    environment = os.environ | {
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": "1",
        "VLLM_NO_USAGE_STATS": "1",
    }
    environment["PYTHONPATH"] = str(metadata.parents[1])
    with subprocess.Popen(command, env=environment, start_new_session=True) as server:
        try:
            while True:
                assert server.poll() is None
                try:
                    urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5).close()
                    break
                except OSError:
                    time.sleep(1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            os.killpg(server.pid, signal.SIGKILL)


async def test_every_form_of_verdict_parses_under_structured_output(url):
    ctx = context_of(f"models.judge.url={url}", "models.judge.sampling.max_tokens=60")
    replies = replies_of(*"abc")
    grades = [ctx.grade(reply, rubric) for reply in replies for rubric in RUBRICS]
    await asyncio.gather(ctx.compare(replies, "Long."), *grades)
    usage = ctx.usage["judge"]
    assert (usage.calls, usage.failures, len(usage.latencies_s)) == (24, {}, 12)
    assert usage.completion_tokens > 24


async def test_the_standard_json_schema_is_taken_too_and_without_it_nothing_parses(url):
    words = (f"models.judge.url={url}", "models.judge.sampling.max_tokens=60")
    held, free = replies_of("a", "b")
    bias = "models.judge.extra_body.logit_bias={'4': 20}"  # For the quotation mark, or the reasoning would not end.
    await context_of(*words, bias, "models.judge.structured_output=json_schema").grade(held, RUBRICS[0])
    await context_of(*words, "models.judge.structured_output=none").grade(free, RUBRICS[0])
    assert "score" in held.metrics and free.judge_failure


async def test_greedy_votes_and_an_overflowing_context_are_handled(url):
    ctx = context_of(f"models.judge.url={url}", "models.judge.sampling={max_tokens: 60, temperature: 0}")
    await ctx.compare(replies_of("a", "b"), "Long.")
    await ctx.grade(*replies_of("x" * 9000), RUBRICS[0])
    assert (ctx.usage["judge"].calls, ctx.usage["judge"].failures) == (7, {"too_long": 1})
