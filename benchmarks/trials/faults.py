"""Checks that a run survives fault after fault, and measures how long it takes to recover from each.

    scripts/loopback unshare --mount python -m benchmarks.faults [--faults 30] [--seed 0] [--short]

A tiny model trains under Ray's real autoscaler, with sampling and learning overlapped, and with its output on a small
disk of its own. Every kind of fault in `fault_kinds.py` comes once, in a seeded order, and then some come again. The
exit status is 1 unless the run finishes, has trained on each row once in each epoch, and leaves no process behind.
"""

import argparse
import json
import math
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

from benchmarks.trials.fault_kinds import CHECKPOINT_EVERY, STALENESS, Faults, healthy_verdict
from raylrl.commands.selftest.tiny import save, tiny_model
from tests.support.commands import Command, command_line, descendants, is_alive, live_actors
from tests.support.judge import ScriptedJudge
from tests.support.local import write_lines
from tests.support.processes import local_cluster
from tests.support.runs import lines_of, samples_of, tiny

TASK_FILE = Path(__file__).with_name("faulty_task.py")
ROW_COUNT = 50
PROMPTS = 4
GROUP_SIZE = 2
CLEAN_UP_S = 60
RAYS_OWN_PROCESSES = ("IDLE", "Agent", "AutoscalingCoordinator")  # They serve the cluster, and outlast any job.
SHORT_TRIAL = ["rollout worker killed", "receiver dies mid-broadcast", "judge fails", "disk full", "learner killed"]


def run_settings(folder, judge_url, *, is_short):
    """Writes a tiny model and some rows into the folder, and returns the settings of a run that does not end."""
    model_folder = save(tiny_model(), folder / "model")
    rows = [{"id": number, "messages": f"question {number}"} for number in range(ROW_COUNT)]
    rows_file = write_lines(folder / "rows.jsonl", rows)
    task_class = "FewRoles" if is_short else "EveryRole"
    settings = [
        f"task={TASK_FILE}:{task_class}",
        f"data.train={rows_file}",
        "profile=cpu",
        "epochs=10000",
        "eval.every=0",
        *tiny(model_folder),
        f"batch.prompts={PROMPTS}",
        f"batch.group_size={GROUP_SIZE}",
        f"staleness={STALENESS}",
        "sync.bucket_mb=0.03",  # The tiny weights then take several buckets, between which an engine can die.
        f"checkpoint.every={CHECKPOINT_EVERY}",
        "timeouts.health_s=20",
        "timeouts.sync_s=120",
        f"models.judge.url={judge_url}",
        "models.judge.retries=1",
        "models.judge.timeout_s=2",
    ]
    if not is_short:
        settings += [
            *tiny(model_folder, "critic"),
            f"models.encoder.path={model_folder}",
            "models.policy.replicas=2",
            "models.policy.learner={workers: 2, zero: 2, labels: {raylrl/capacity: on-demand}}",
            "models.policy.labels={raylrl/capacity: spot}",
            "models.policy.cpus=0.6",
        ]
    return settings


def check_rows(run_folder, epochs):
    """Asserts that the finished run has trained on each row once in each epoch. Returns its number of steps."""
    steps = lines_of(run_folder)[1]  # The lines of the RL steps in metrics.jsonl.
    expected_step_count = math.ceil(epochs * ROW_COUNT / PROMPTS)
    assert [metrics["step"] for metrics in steps] == list(range(1, expected_step_count + 1))
    assert max(metrics["policy/staleness_max"] for metrics in steps) <= STALENESS
    assert (run_folder / "final/policy").exists()

    samples = samples_of(run_folder / "samples")
    assert not any(sample["dropped"] or sample["reward"] is None for sample in samples)
    trained_row_ids = [sample["row_id"] for sample in samples[::GROUP_SIZE]]  # One id for each group of replies.
    assert len(trained_row_ids) == epochs * ROW_COUNT
    all_row_ids = {str(number) for number in range(ROW_COUNT)}
    for epoch_start in range(0, len(trained_row_ids), ROW_COUNT):
        assert set(trained_row_ids[epoch_start : epoch_start + ROW_COUNT]) == all_row_ids
    return len(steps)


def leftovers(environment, signalled_processes):
    """Returns a description of each process and each actor of the run that is still there."""
    names = [actor["name"] for actor in live_actors(environment)]
    for process in descendants().values():
        command = command_line(process)
        if command.startswith("ray::") or "sandbox" in command:
            names.append(command)
    descriptions = [str(process) for process in signalled_processes if is_alive(process)]
    for name in names:
        if not any(rays_own in name for rays_own in RAYS_OWN_PROCESSES):
            descriptions.append(name)
    return descriptions


def check_nothing_is_left(environment, signalled_processes):
    """Asserts that all of the run's processes and actors are gone within CLEAN_UP_S."""
    deadline = time.monotonic() + CLEAN_UP_S
    while True:
        still_there = leftovers(environment, signalled_processes)
        if not still_there:
            return
        assert time.monotonic() < deadline, still_there
        time.sleep(0.5)


def kinds_to_inflict(arguments, all_kinds, rng):
    """Returns the kinds of fault that the command line asks for, in order."""
    each_kind_once = rng.sample(all_kinds, len(all_kinds))
    repeated_kinds = rng.choices(all_kinds, k=arguments.faults)
    if arguments.only:
        return arguments.only
    if arguments.short:
        return SHORT_TRIAL
    return (each_kind_once + repeated_kinds)[: arguments.faults]


def run_trial(run, faults, kinds):
    """Starts the run, inflicts the faults, lets the run finish, and checks it. Returns the result to print."""
    run.start()
    run.wait_until(lambda: run.step > CHECKPOINT_EVERY)
    recovery_s_by_kind = defaultdict(list)
    for kind in kinds:
        recovery_s = round(faults.inflict_and_recover(kind))
        recovery_s_by_kind[kind].append(recovery_s)
        print(f"{kind}: {recovery_s} s", file=sys.stderr, flush=True)

    epochs = run.step * PROMPTS // ROW_COUNT + 2  # The run is to finish its present epoch, and one more.
    faults.restart_driver(signal.SIGTERM, f"epochs={epochs}")
    run.finish()
    step_count = check_rows(run.output, epochs)
    check_nothing_is_left(run.environment, faults.signalled_processes)
    return {"faults": len(kinds), "steps": step_count, "recovery_s": recovery_s_by_kind}


@contextmanager
def small_disk(mount_point):
    """Mounts a disk of 64 MB, which the trial can fill without harm to anything else."""
    mount_point.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", mount_point], check=True)
    try:
        yield mount_point
    finally:
        subprocess.run(["umount", "--lazy", mount_point], check=True)


def print_log(run):
    """Prints the run's log to standard error, without the progress lines, which end with the time that is left."""
    for line in run.log.splitlines():
        if not line.endswith(" left"):
            print(line, file=sys.stderr)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--short", action="store_true", help="five faults, with few roles, on one node")
    parser.add_argument("--only", nargs="+", metavar="KIND", help="these kinds, in this order")
    arguments = parser.parse_args()

    rng = random.Random(arguments.seed)
    cluster_flags = ["--nodes=0", "--head-cpus=2"] if arguments.short else ["--nodes=6", "--cpus=1", "--idle-s=120"]
    with (
        tempfile.TemporaryDirectory() as folder_name,
        ScriptedJudge() as judge,
        local_cluster(*cluster_flags) as environment,
        small_disk(Path(folder_name, "disk")) as disk,
    ):
        folder = Path(folder_name)
        judge.script = healthy_verdict
        settings = run_settings(folder, judge.url, is_short=arguments.short)
        run = Command(environment, disk / "run", folder / "log", *settings)  # `raylrl run`, with that output and log.
        faults = Faults(run, judge, folder, rng)
        kinds = kinds_to_inflict(arguments, list(faults.inflict_by_kind), rng)
        try:
            result = run_trial(run, faults, kinds)
        finally:
            run.process.kill()
            print_log(run)
        judge.shutdown()
    print(json.dumps(result))


if __name__ == "__main__":
    main()
