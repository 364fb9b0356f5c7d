import asyncio
import itertools
import os
import shutil
import threading
from contextlib import suppress

import pytest

from raylrl.commands.selftest.tiny import random_groups
from raylrl.errors import DamagedCheckpoint, RunError, StorageError, UsageError
from raylrl.filesystem import Store
from raylrl.records import Batch
from raylrl.store.checkpoint_store import CheckpointStore
from raylrl.store.folder import RunFolder
from tests.support.checkpoints import LocalLearner, checkpointer_of, run_of
from tests.support.learner import relative_error, trainer_of, weights_of
from tests.support.local import job_of, read_lines

pytestmark = pytest.mark.usefixtures("process_group")
POLICIES = ("agent_0", "agent_1")


@pytest.fixture(scope="module")
def trainers(llama):
    return {name: trainer_of(llama) for name in POLICIES}


class Training:
    def __init__(self, output, trainers, *words, keep=1):
        words = f"output={output}", "checkpoint.every=1", f"checkpoint.keep={keep}", "kl.coef=0", *words
        self.run = run_of(job_of(*words, task="tldr"))
        self.trainers = trainers
        self.checkpointer = checkpointer_of(self.run, trainers)

    async def resume(self):
        for name in POLICIES:
            await self.checkpointer.restore(name)
        self.run.roll_back()
        return self

    async def step(self, *, settle=True):
        number = self.run.state.step + 1
        async with self.checkpointer.blocking_checkpoints():
            for seed, trainer in enumerate(self.trainers.values(), 2 * number):
                trainer.step(Batch("rl", random_groups(seed=seed), lr=1e-2))
            self.run.folder.add_metrics({"step": number, "time/step_s": 0})
            self.run.advance_state(stage="step", step=number)
        await self.checkpointer.save_if_due()
        if settle:
            await self.checkpointer.wait_for_write()
        return self.weights()

    def weights(self):
        weights = {}
        for policy in POLICIES:
            for name, tensor in weights_of(self.trainers[policy]).items():
                weights[policy, name] = tensor
        return weights


def break_the_disk(monkeypatch, at, *, for_good):
    """Returns the names of the operations that have failed."""
    count = itertools.count()
    failed = []
    write = Store.write
    remove = Store.remove
    flush = RunFolder.flush

    def chance(name):
        if next(count) == at or (failed and for_good):
            failed.append(name)
            raise StorageError("Input/output error.")

    def risky_write(store, name, content):
        chance(name)
        return write(store, name, content)

    def risky_remove(store, *names):
        for name in names:
            chance(f"remove {name}")
            remove(store, name)

    def risky_flush(folder):
        chance("logs")
        return flush(folder)

    monkeypatch.setattr(Store, "write", risky_write)
    monkeypatch.setattr(Store, "remove", risky_remove)
    monkeypatch.setattr(RunFolder, "flush", risky_flush)
    return failed


@pytest.mark.parametrize("for_good", [False, True], ids=["once", "as in a crash"])
async def test_a_failure_at_any_write_leaves_one_whole_step_of_every_policy(trainers, tmp_path, monkeypatch, for_good):
    first = await Training(tmp_path / "first", trainers).step()
    reached = {}
    for at in itertools.count():
        output = shutil.copytree(tmp_path / "first", tmp_path / str(at))
        training = await Training(output, trainers).resume()
        with monkeypatch.context() as patch:
            failed = break_the_disk(patch, at, for_good=for_good)
            second = await training.step()
        if not failed:
            break
        training = await Training(output, trainers).resume()
        reached[at, failed[0]] = step = training.run.state.step
        assert relative_error(training.weights(), {1: first, 2: second}[step]) == 0 < relative_error(first, second)
        assert [line["step"] for line in read_lines(output / "metrics.jsonl")] == [1, 2][:step]
        await training.step()
        assert [file.name for file in (output / "checkpoints").iterdir()] == [f"step-{step + 1:06}"]
    shards = [f"{kind}-0-0.safetensors" for kind in ("weights", "exp_avg", "exp_avg_sq")] * 2
    assert [name for (_, name), step in reached.items() if step == 1] == [
        *shards,
        "logs",
        "step-000002/checkpoint.json",
    ]
    assert [name.split("/")[0] for (_, name), step in reached.items() if step == 2] == ["remove step-000001"] * 7


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("agent_1/exp_avg-0-0.safetensors", lambda file: os.truncate(file, 100), "has 100 of its"),
        ("agent_0/weights-0-0.safetensors", os.unlink, "is missing"),
        ("checkpoint.json", lambda file: os.truncate(file, 100), "cannot be read"),
    ],
)
async def test_a_damaged_checkpoint_is_passed_over_by_name(trainers, tmp_path, capsys, file, damage, cause):
    training = Training(tmp_path, trainers, keep=2)
    first, _ = await training.step(), await training.step()
    damage(tmp_path / "checkpoints/step-000002" / file)
    assert relative_error((await Training(tmp_path, trainers).resume()).weights(), first) == 0
    assert f"{file} {cause}" in capsys.readouterr().err

    damage(tmp_path / "checkpoints/step-000001" / file)
    with pytest.raises(UsageError, match=r"step-000001 is damaged.*has no other"):
        Training(tmp_path, trainers)


async def test_a_flipped_bit_shows_on_loading_and_the_checkpoint_before_takes_its_place(trainers, tmp_path):
    training = Training(tmp_path, trainers, keep=2)
    first, _ = await training.step(), await training.step()
    file = tmp_path / "checkpoints/step-000002/agent_1/weights-0-0.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + bytes([file.read_bytes()[-1] ^ 1]))
    with pytest.raises(DamagedCheckpoint, match="checksum") as caught:
        training = Training(tmp_path, trainers)
        await training.resume()
    training.run.skip_damaged_checkpoint(caught.value)
    assert relative_error((await training.resume()).weights(), first) == 0


async def test_nothing_is_removed_when_no_checkpoint_loads(trainers, tmp_path):
    training = Training(tmp_path, trainers, keep=2)
    await training.step()
    await training.step()
    training.run.skip_damaged_checkpoint(DamagedCheckpoint("it lacks the weights of a renamed tensor"))
    with pytest.raises(UsageError, match="has no other"):
        training.run.skip_damaged_checkpoint(DamagedCheckpoint("so does this"))
    assert training.run.checkpoints.names() == ["step-000001", "step-000002"]


async def test_training_does_not_go_on_for_ever_while_checkpoints_fail(trainers, tmp_path, monkeypatch):
    training = Training(tmp_path, trainers, "timeouts.storage_s=0.5")
    break_the_disk(monkeypatch, 0, for_good=True)
    await training.step()
    await training.step()
    await asyncio.sleep(0.5)
    with pytest.raises(RunError, match="Input/output error"):
        await training.step()
    assert training.run.state.step == 2
    assert training.checkpointer.can_save
    assert not training.run.is_step_saved


async def test_a_step_that_fails_after_its_update_is_saved_and_one_that_fails_within_it_is_not(trainers, tmp_path):
    training = Training(tmp_path, trainers)
    for has_advanced in (True, False):
        with suppress(RunError):
            async with training.checkpointer.blocking_checkpoints():
                if has_advanced:
                    training.run.advance_state(stage="step", step=1)
                raise RunError("The sync failed.")
        assert training.checkpointer.can_save == has_advanced


async def test_a_checkpoint_whose_step_made_no_update_follows_the_next_step(trainers, tmp_path):
    training = Training(tmp_path, trainers, "checkpoint.every=3", keep=9)
    for step in (0, 1, 2, 4, 5):
        async with training.checkpointer.blocking_checkpoints():
            training.run.advance_state(stage="step", step=step)
        await training.checkpointer.save_if_due()
        await training.checkpointer.wait_for_write()
    assert training.run.checkpoints.names() == ["step-000000", "step-000004"]


async def test_pruning_keeps_the_last_few_and_the_best(trainers, tmp_path):
    training = Training(tmp_path, trainers, keep=2)
    for reward in (0.1, 0.9, None, 0.3, 0.9, None):
        await training.step()
        await training.checkpointer.save_if_best(training.run.state.step, reward)
        await training.checkpointer.wait_for_write()
    store = CheckpointStore(str(tmp_path))
    assert store.names() == [f"step-00000{n}" for n in (2, 5, 6)]
    assert store.best() == ("step-000002", 0.9)


async def test_training_goes_on_while_a_slow_store_takes_a_checkpoint(trainers, tmp_path, monkeypatch):
    is_open = threading.Event()
    training = Training(tmp_path, trainers, keep=9)

    async def saved_once_open(learner):
        assert await asyncio.to_thread(is_open.wait, 20)
        return await asyncio.to_thread(learner._write)

    monkeypatch.setattr(LocalLearner, "wait_until_saved", saved_once_open)
    first, *_ = [await training.step(settle=False) for _ in range(3)]
    assert training.run.checkpoints.names() == []
    is_open.set()
    await training.checkpointer.wait_for_write()
    assert relative_error((await Training(tmp_path, trainers).resume()).weights(), first) == 0


async def test_pruning_leaves_a_checkpoint_that_was_moved_away_and_linked(trainers, tmp_path):
    training = Training(tmp_path / "run", trainers)
    link = tmp_path / "run/checkpoints/step-000001"
    await training.step()
    archive = link.rename(tmp_path / "archive")
    link.symlink_to(archive)
    kept = sorted(archive.rglob("*"))
    await training.step()
    assert sorted(archive.rglob("*")) == kept
