import asyncio
from dataclasses import replace

import numpy as np
import pytest
import torch

from raylrl.actors.transformers.engine import TransformersEngine
from raylrl.actors.transformers.shared_cache import ROOM_TOKENS
from raylrl.commands.selftest.tiny import EOS, naive_logprobs, save, tiny_model
from raylrl.config.models import Sampling
from raylrl.errors import RunError, SyncError
from raylrl.models.offload import MIN_BYTES, tensors_reachable_from
from raylrl.records import Example, Request
from raylrl.sync.layout import WeightLayout, WeightProbe
from raylrl.sync.messages import Delivery
from raylrl.sync.object_store import ObjectStoreTransport
from raylrl.sync.tensors import checksum, pack_bucket
from tests.support.local import job_of
from tests.support.messages import naming
from tests.support.models import gap, miniature_of
from tests.support.turns import stop_string_in

PROMPT = list(range(10, 30))
TOKEN_BYTES = 2 * 2 * 2 * 32 * 4  # The tiny model's keys and values, layers, key heads and their width, in fp32.


async def engine_of(folder, *words, trained=False):
    settings = job_of(f"models.policy.path={folder}", "models.policy.dtype=float32", *words).settings
    engine = TransformersEngine("policy", settings, trained)
    await engine.start()
    return engine


def request(prompt=PROMPT, n=3, seed=0, **sampling):
    return Request(prompt, n, Sampling(**{"max_tokens": 12} | sampling), seed)


def worst_gap(model, asked, completions):
    fields = {"temperature": asked.sampling.temperature, "min_tokens": asked.sampling.min_tokens}
    examples = [
        Example(np.array(asked.prompt_ids + completion.token_ids), len(asked.prompt_ids), **fields)
        for completion in completions
    ]
    return max(
        gap(naive_logprobs(model, example), completion.logprobs)
        for example, completion in zip(examples, completions, strict=True)
    )


def shapes_seen(engine):
    shapes = []
    engine._decoder.model.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: shapes.append(tuple(ids[0].shape))
    )
    return shapes


def eager_to_stop():
    model = tiny_model("phi", tie_word_embeddings=False)
    model.lm_head.bias.data[EOS] = 5
    return model


async def send(engine, model, version):
    tensors = dict(model.named_parameters())
    layout = WeightLayout.from_shapes({name: tensor.shape for name, tensor in tensors.items()}, torch.float32, 20_000)
    flats = [
        pack_bucket([tensors[name].data for name, _ in bucket], "float32").numpy() for bucket in layout.shapes_by_bucket
    ]
    await engine.begin_sync(layout)
    await engine.receive(
        version, Delivery(ObjectStoreTransport.name, layout, [asyncio.sleep(0, flat) for flat in flats])
    )


async def verify(engine, model, sent=None):
    sums = {name: checksum(tensor.data) for name, tensor in (sent or model).named_parameters()}
    await engine.verify(
        WeightProbe(PROMPT, naive_logprobs(model, Example(np.array(PROMPT), 1)).tolist(), sums, {}), None
    )


@pytest.mark.parametrize(
    ("kind", "changes"), [("llama", {}), ("qwen3", {}), ("gpt2", {}), ("mistral", {"sliding_window": 6})]
)
async def test_logprobs_equal_naive_ones_as_uneven_requests_come_and_go(tmp_path, kind, changes):
    model = tiny_model(kind, **changes)
    engine = await engine_of(save(model, tmp_path), "models.policy.engine_kwargs.max_num_seqs=8")
    prompts = [PROMPT, PROMPT[:9], [7], PROMPT, [*PROMPT[:5], 99, 98], [*PROMPT, 3, 4]]
    asked = []
    for number, prompt in enumerate(prompts):
        temperature = 1.5 if number % 2 else 0.6
        asked.append(request(prompt, seed=number, max_tokens=3 + 4 * (number % 3), temperature=temperature))
    groups = await asyncio.gather(*map(engine.generate, asked))
    for group_request, completions in zip(asked, groups, strict=True):
        assert len(completions) == 3
        assert worst_gap(model, group_request, completions) < 1e-4


@pytest.mark.parametrize(("dtype", "bound"), [("float32", 1e-4), ("bfloat16", 0.15)])
async def test_groups_that_join_long_replies_and_lose_rows_one_by_one_keep_their_logprobs(tmp_path, dtype, bound):
    model = tiny_model()
    engine = await engine_of(save(model, tmp_path), f"models.policy.dtype={dtype}")
    engine._decoder.stop_ids = list(range(0, len(model.lm_head.weight), 25))  # So that rows end at random.
    shapes = shapes_seen(engine)
    asked = []
    work = []
    for number, (prompt, rows) in enumerate([(PROMPT[:4], 9), (PROMPT, 2), (PROMPT[5:], 5), ([7], 1)]):
        asked.append(request(prompt, rows, seed=number, max_tokens=2 * ROOM_TOKENS + 5))
        work.append(asyncio.ensure_future(engine.generate(asked[-1])))
        while len(shapes) < 6 * (number + 1) and not work[-1].done():
            await asyncio.sleep(0)
    groups = await asyncio.gather(*work)
    lengths = {len(completion.token_ids) for group in groups for completion in group}
    assert len(lengths) > 8 and max(lengths) > ROOM_TOKENS and max(rows for rows, _ in shapes) > 9
    for group_request, completions in zip(asked, groups, strict=True):
        assert worst_gap(model, group_request, completions) < bound


async def test_requests_share_a_batch_prompts_are_prefilled_once_and_finished_rows_leave(llama):
    engine = await engine_of(llama)
    shapes = shapes_seen(engine)
    short = request(n=3, max_tokens=2, min_tokens=2)
    long = request([*PROMPT[:15], 50], n=2, max_tokens=4, min_tokens=4)
    await asyncio.gather(engine.generate(short), engine.generate(long))
    assert shapes == [(1, 20), (1, 1), (5, 1), (2, 1), (2, 1)]


async def test_min_tokens_masks_the_stop_token_in_the_logprobs_too(tmp_path):
    model = eager_to_stop()
    engine = await engine_of(save(model, tmp_path))
    asked = request(n=16, min_tokens=3, max_tokens=5)
    completions = await engine.generate(asked)
    assert min(len(completion.token_ids) for completion in completions) == 4
    assert worst_gap(model, asked, completions) < 1e-4
    for completion in completions:
        assert completion.finish_reason == ("stop" if completion.token_ids[-1] == EOS else "length")
    assert {(len(completion.token_ids), completion.finish_reason) for completion in completions} >= {
        (5, "stop"),
        (5, "length"),
    }


async def test_a_stop_string_ends_the_work_with_the_token_that_completes_it(llama):
    engine = await engine_of(llama)
    asked = request(n=1, max_tokens=60, min_tokens=60)
    (whole,) = await engine.generate(asked)
    stop, count = stop_string_in(whole.token_ids, engine.chat.decode)
    shapes = shapes_seen(engine)
    (stopped,) = await engine.generate(replace(asked, stop=["never said", stop]))
    assert (stopped.finish_reason, stopped.token_ids, len(shapes)) == ("stop", whole.token_ids[:count], count)
    assert worst_gap(tiny_model(), asked, [stopped]) < 1e-4


async def test_group_members_differ_and_a_seed_repeats_in_any_company(llama):
    engine = await engine_of(llama)
    alone = await engine.generate(request())
    again, other = await asyncio.gather(engine.generate(request()), engine.generate(request(seed=1)))
    assert [completion.token_ids for completion in alone] == [completion.token_ids for completion in again]
    assert len({tuple(completion.token_ids) for completion in alone + other}) == 6


async def test_tokens_are_drawn_as_often_as_their_probability(llama):
    completions = await (await engine_of(llama)).generate(request(n=4000, max_tokens=1, temperature=0.3))
    expected = (tiny_model()(torch.tensor([PROMPT])).logits[0, -1] / 0.3).softmax(-1)
    drawn = (
        torch.bincount(torch.tensor([completion.token_ids[0] for completion in completions]), minlength=len(expected))
        / 4000
    )
    assert expected.max() > 0.1 and gap(drawn, expected) < 0.025


@pytest.mark.parametrize(
    "sampling", [{"temperature": 0}, {"top_k": 1}, {"top_p": 1e-6}, {"top_k": 1, "repetition_penalty": 3.0}]
)
async def test_greedy_settings_give_what_transformers_generates(llama, sampling):
    penalty = sampling.get("repetition_penalty", 1.0)
    expected = tiny_model().generate(
        torch.tensor([PROMPT]), max_new_tokens=12, do_sample=False, repetition_penalty=penalty
    )
    for completion in await (await engine_of(llama)).generate(request(**sampling)):
        assert PROMPT + completion.token_ids == expected[0].tolist()


async def test_the_checkpoints_generation_defaults_change_nothing(llama, tmp_path):
    model = tiny_model()
    model.generation_config.update(do_sample=True, top_k=2, temperature=0.1, repetition_penalty=2.0)
    plain = await engine_of(llama)
    opinionated = await engine_of(save(model, tmp_path))
    assert await plain.generate(request()) == await opinionated.generate(request())


async def test_an_engine_serves_only_verified_weights(llama):
    engine = await engine_of(llama, trained=True)
    newer = tiny_model(initializer_range=0.2)
    waiting = asyncio.ensure_future(engine.generate(request()))
    older = tiny_model()
    await send(engine, older, version=0)
    with pytest.raises(SyncError, match="log-probs differ"):
        await verify(engine, newer, sent=older)
    await asyncio.sleep(0.3)
    assert not waiting.done()
    await send(engine, newer, version=1)
    await verify(engine, newer)
    completions = await waiting
    assert worst_gap(newer, request(), completions) < 1e-4 and completions[0].tokens.versions == [1]


async def test_a_reply_in_flight_outlasts_a_sync_and_keeps_its_earlier_logprobs(llama):
    engine = await engine_of(llama, trained=True)
    older = tiny_model()
    newer = tiny_model(initializer_range=0.2)
    await send(engine, older, version=0)
    await verify(engine, older)
    shapes = shapes_seen(engine)
    in_flight = asyncio.ensure_future(engine.generate(request(n=1, max_tokens=60, min_tokens=60)))
    while len(shapes) < 4:
        await asyncio.sleep(0)
    await send(engine, newer, version=1)
    await verify(engine, newer)
    (completion,) = await in_flight
    under_older = naive_logprobs(older, Example(np.array(PROMPT + completion.token_ids), len(PROMPT), min_tokens=60))
    first, switch = completion.tokens.version_starts
    assert completion.tokens.versions == [0, 1] and first == 0 and switch >= 3
    assert gap(under_older[:switch], completion.logprobs[:switch]) < 1e-4
    assert gap(under_older[switch], completion.logprobs[switch]) > 1e-2


@pytest.mark.parametrize("family", ["Llama", "Mistral", "Qwen3-Next"])
async def test_later_turns_compute_only_their_new_tokens_unless_a_hybrids_and_keep_their_logprobs(tmp_path, family):
    model = miniature_of(family)  # Mistral has a window, which the turns outgrow.
    engine = await engine_of(save(model, tmp_path))
    shapes, prompts = shapes_seen(engine), [PROMPT, PROMPT, PROMPT[:11]]
    for turn in range(3):
        shapes.clear()
        asked = [request(prompt, n=2, seed=n, max_tokens=3 + n) for n, prompt in enumerate(prompts)]
        groups = await asyncio.gather(*map(engine.generate, asked))
        for group_request, completions in zip(asked, groups, strict=True):
            assert worst_gap(model, group_request, completions) < 1e-4
        if turn:  # Its last sampled token has not been through the model either.
            expected = [len(prompt) if family == "Qwen3-Next" else 3 for prompt in prompts]
            assert [
                len(prompt) - group[0].cached_tokens for prompt, group in zip(prompts, groups, strict=True)
            ] == expected
            assert sorted(tokens for _, tokens in shapes[:3]) == sorted(expected)
        prompts = [[*prompt, *group[turn % 2].token_ids, 8, 9] for prompt, group in zip(prompts, groups, strict=True)]


async def test_no_turn_goes_on_from_what_older_weights_computed_even_for_a_reply_that_outlasted_them(llama):
    engine = await engine_of(llama, trained=True)
    older = tiny_model()
    newer = tiny_model(initializer_range=0.2)
    await send(engine, older, version=0)
    await verify(engine, older)
    (finished,) = await engine.generate(request(n=1))
    shapes = shapes_seen(engine)
    in_flight = asyncio.ensure_future(engine.generate(request(PROMPT[1:], n=1, max_tokens=60, min_tokens=60)))
    while len(shapes) < 4:
        await asyncio.sleep(0)
    await send(engine, newer, version=0)  # As after a warm-up, the version stays.
    assert not in_flight.done()
    await verify(engine, newer)
    for ids in (PROMPT + finished.token_ids, PROMPT[1:] + (await in_flight)[0].token_ids):
        asked = request(ids)
        completions = await engine.generate(asked)
        assert completions[0].cached_tokens == 0 and worst_gap(newer, asked, completions) < 1e-4


async def test_a_deterministic_engines_bits_do_not_depend_on_what_it_did_before(llama):
    used, fresh = [await engine_of(llama, "deterministic=true") for _ in range(2)]
    (first,) = await used.generate(request(n=1))
    second = request([*PROMPT, *first.token_ids, 8, 9])
    assert await used.generate(second) == await fresh.generate(second)


async def test_the_prefix_cache_holds_no_more_than_the_plan_counts_and_forgets_the_oldest(llama):
    engine = await engine_of(llama, "models.policy.max_model_len=32", "models.policy.engine_kwargs.max_num_seqs=2")
    asked = [request([first, *PROMPT], n=1, max_tokens=10, min_tokens=10) for first in range(3, 9)]
    for filling_request in asked:
        await engine.generate(filling_request)
    kept = [list(layers.values()) for layers in engine._decoder._prefixes._layers.values()]
    held = sum(tensor.untyped_storage().nbytes() for tensor in tensors_reachable_from(kept))
    assert held == 2 * 30 * TOKEN_BYTES
    newest_first = asked[::-1][:3]
    assert [(await engine.generate(repeated))[0].cached_tokens for repeated in newest_first] == [20, 20, 0]


async def test_a_failed_batch_tells_its_callers_and_the_engine_goes_on(llama):
    engine = await engine_of(llama)
    with pytest.raises(IndexError):
        await engine.generate(request([10**6]))
    assert len(await engine.generate(request())) == 3


@pytest.mark.parametrize("family", ["Llama", "Qwen3-Next"])
async def test_asleep_it_holds_no_weights_and_its_replies_then_go_on_from_their_tokens(tmp_path, family):
    engine = await engine_of(save(miniature_of(family), tmp_path))
    asked, shapes = request(max_tokens=30, min_tokens=30), shapes_seen(engine)
    unbroken, passes = await engine.generate(asked), len(shapes)
    replies = asyncio.ensure_future(engine.generate(asked))
    while len(shapes) < passes + 5:
        await asyncio.sleep(0.001)
    await engine.sleep()
    later = asyncio.ensure_future(engine.generate(request()))
    passes = len(shapes)
    assert max(tensor.untyped_storage().nbytes() for tensor in tensors_reachable_from(engine._decoder)) < MIN_BYTES
    with pytest.raises(RunError, match=naming("asleep", "load weights")):
        await engine.receive(1, Delivery(ObjectStoreTransport.name, WeightLayout("float32", []), []))
    await engine.wake(only_weights=True)
    with pytest.raises(RunError, match=naming("asleep", "verify")):
        await engine.verify(WeightProbe([], [], {}, {}), None)
    await asyncio.sleep(0.1)
    assert len(shapes) == passes and not replies.done()
    await engine.wake()
    assert [completion.token_ids for completion in await replies] == [completion.token_ids for completion in unbroken]
    for resumed, expected in zip(await replies, unbroken, strict=True):
        assert gap(resumed.logprobs, expected.logprobs) < 1e-4
    assert len(await later) == 3
