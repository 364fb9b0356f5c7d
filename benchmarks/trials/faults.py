"""Does a run survive fault after fault, and how long does each take to recover from?

    scripts/loopback unshare --mount python benchmarks/faults.py [--faults 30] [--seed 0] [--short]

A tiny model trains with overlap under the real autoscaler, with its output on a small disk of its own. Every kind of
fault comes once, in a seeded order, and then some come again. Exits 1 unless the run finishes, has trained on each row
once in each epoch, and leaves no process.
"""

import argparse
import contextlib
import json
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[2]))

from raylrl.commands.selftest.tiny import save, tiny_model
from tests.support.commands import Command, command_line, descendants, is_alive, live_actors
from tests.support.judge import Answer, ScriptedJudge
from tests.support.local import write_lines
from tests.support.processes import local_cluster
from tests.support.runs import lines_of, samples_of, tiny

ROWS, PROMPTS, GROUP, STALENESS, EVERY = 50, 4, 2, 1, 5
HEALTH_S, OUTAGE_S = 20, 5
ROLES = {
    "engine": "engine of policy",
    "hosted judge": "engine of critic",
    "scorer": "The scorer",
    "sandbox": "The sandbox",
    "rollout worker": "A rollout worker",
    "judge's client": "The client of judge",
    "learner": "RayTrainWorker",
}
COSTS_NO_PROCESS = ("judge fails", "judge hangs", "disk full")
RAYS_OWN = ("IDLE", "Agent", "AutoscalingCoordinator")  # They serve the cluster, and outlast any job.
SHORT = ["rollout worker killed", "receiver dies mid-broadcast", "judge fails", "disk full", "learner killed"]


def score(request):
    return json.dumps({"score": len(str(request)) % 4})


class Faults:
    def __init__(self, run, judge, folder, rng):
        self.run, self.judge, self.folder, self.rng, self.victims = run, judge, folder, rng, []
        self.kinds = {
            f"{role} {fate}": partial(self.signal_role, name, number)
            for role, name in ROLES.items()
            for fate, number in (("killed", signal.SIGKILL), ("frozen", signal.SIGSTOP))
        }
        self.kinds |= {
            "engine's node removed": partial(self.remove_node, ROLES["engine"]),
            "learner's node removed": partial(self.remove_node, ROLES["learner"]),
            "learner's node drained": self.drain_node,
            "receiver dies mid-broadcast": (folder / "arm").touch,
            "judge fails": partial(self.fail_judge, Answer("on fire", 500)),
            "judge hangs": partial(self.fail_judge, Answer(delay_s=OUTAGE_S)),
            "disk full": self.fill_disk,
            "driver killed": partial(self.submit_again, signal.SIGKILL),
            "driver terminated": partial(self.submit_again, signal.SIGTERM),
        }

    def actor(self, name):
        found = [it for it in live_actors(self.run.environment) if name in it["name"]]
        return self.rng.choice(sorted(found, key=lambda it: it["pid"]))

    def pids_of(self, *names):
        return {it["pid"] for it in live_actors(self.run.environment) if any(name in it["name"] for name in names)}

    def signal_role(self, name, number):
        self.victims.append(victim := descendants()[self.actor(name)["pid"]])
        victim.send_signal(number)

    def remove_node(self, name):
        raylet = descendants()[self.actor(name)["pid"]].parent()
        assert "raylet" in raylet.name()
        for process in [raylet, *raylet.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def drain_node(self):
        words = f"--node-id={self.actor(ROLES['learner'])['node_id']}", "--deadline-remaining-seconds=120"
        words = *words, "--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=spot"
        subprocess.run(
            [Path(sys.executable).with_name("ray"), "drain-node", *words], env=self.run.environment, check=True
        )

    def fail_judge(self, answer):
        with self.until_told("judge is down"):
            self.judge.script = lambda request: answer
        self.judge.script = score

    def fill_disk(self):
        """The run deletes a checkpoint that it could not finish and goes on, so any room that it frees is taken too."""
        ballast, is_over = self.run.output.with_name("ballast"), threading.Event()

        def keep_full():
            with ballast.open("wb", 0) as stream:
                while not is_over.is_set():
                    try:
                        stream.write(bytes(4096))
                    except OSError:
                        time.sleep(0.001)

        filler = threading.Thread(target=keep_full, daemon=True)
        with self.until_told("No space left on device. The run waits"):
            filler.start()
        is_over.set()
        filler.join()
        ballast.unlink()

    @contextlib.contextmanager
    def until_told(self, words):
        """The fault lasts until the run has spoken of it, and then for a while in which it must make no step."""
        said = len(self.run.log)
        yield
        self.run.wait_until(lambda: words in self.run.log[said:])
        time.sleep(1)
        step = self.run.step
        time.sleep(OUTAGE_S - 1)
        assert self.run.step == step

    def submit_again(self, number, *words):
        step = self.run.step
        self.run.process.send_signal(number)
        self.run.process.wait(120)
        if number == signal.SIGTERM:
            assert (self.run.output / f"checkpoints/step-{self.run.step:06}/checkpoint.json").exists()
            assert self.run.step >= step and self.run.process.returncode == 1
        self.run.start(*words)

    def suffer(self, kind):
        """Returns the seconds until every role is back, and the run is further than episodes in hand could take it."""
        run, began, said = self.run, time.monotonic(), len(self.run.log)
        judges = self.pids_of(ROLES["hosted judge"], ROLES["scorer"], ROLES["sandbox"])
        self.kinds[kind]()
        furthest = run.step

        def is_whole():
            since = run.log[said:]
            if "start again" in since or "Resuming" in since:
                return "Writing to" in since
            lost = since.count("It is being replaced")
            return kind in COSTS_NO_PROCESS or 0 < lost <= since.count("has been replaced")

        run.wait_until(is_whole)
        furthest = max(furthest, run.step)
        run.wait_until(lambda: run.step > furthest + STALENESS + 1)
        seconds = time.monotonic() - began
        run.wait_until(lambda: run.step > furthest + EVERY + 1)
        if kind in ("learner killed", "learner frozen"):
            assert "The learners start again" in run.log[said:] and judges <= self.pids_of("")
        return seconds


def words_for(folder, judge, *, is_short):
    model = save(tiny_model(), folder / "model")
    rows = write_lines(folder / "rows.jsonl", [{"id": n, "messages": f"question {n}"} for n in range(ROWS)])
    task = f"{Path(__file__).with_name('faulty_task.py')}:{'Lean' if is_short else 'EveryRole'}"
    words = [f"task={task}", f"data.train={rows}", "profile=cpu", "epochs=10000", "eval.every=0", *tiny(model)]
    words += [f"batch.prompts={PROMPTS}", f"batch.group_size={GROUP}", f"staleness={STALENESS}", "sync.bucket_mb=0.03"]
    words += [f"checkpoint.every={EVERY}", f"timeouts.health_s={HEALTH_S}", "timeouts.sync_s=120"]
    words += [f"models.judge.{it}" for it in (f"url={judge.url}", "retries=1", "timeout_s=2")]
    if not is_short:
        words += [*tiny(model, "critic"), f"models.encoder.path={model}", "models.policy.replicas=2"]
        words += ["models.policy.learner={workers: 2, zero: 2, labels: {raylrl/capacity: on-demand}}"]
        words += ["models.policy.labels={raylrl/capacity: spot}", "models.policy.cpus=0.6"]
    return words


def check_rows(output, epochs):
    steps, samples = lines_of(output)[1], samples_of(output / "samples")
    order = [it["row_id"] for it in samples[::GROUP]]
    assert [it["step"] for it in steps] == list(range(1, -(-epochs * ROWS // PROMPTS) + 1))
    assert len(order) == epochs * ROWS and not any(it["dropped"] or it["reward"] is None for it in samples)
    assert all(Counter(order[at : at + ROWS]) == Counter(map(str, range(ROWS))) for at in range(0, len(order), ROWS))
    assert max(it["policy/staleness_max"] for it in steps) <= STALENESS and (output / "final/policy").exists()
    return len(steps)


def left_behind(faults):
    processes = [it for it in map(command_line, descendants().values()) if it.startswith("ray::") or "sandbox" in it]
    found = [*processes, *(it["name"] for it in live_actors(faults.run.environment))]
    return [it for it in found if not any(name in it for name in RAYS_OWN)] + [*filter(is_alive, faults.victims)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--short", action="store_true", help="five faults, with few roles, on one node")
    parser.add_argument("--only", nargs="+", metavar="KIND", help="these kinds, in this order")
    arguments = parser.parse_args()
    rng, seconds = random.Random(arguments.seed), defaultdict(list)
    nodes = ("--nodes=0", "--head-cpus=2") if arguments.short else ("--nodes=6", "--cpus=1", "--idle-s=120")
    with tempfile.TemporaryDirectory() as name, ScriptedJudge() as judge, local_cluster(*nodes) as environment:
        judge.script, folder = score, Path(name)
        (folder / "disk").mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", folder / "disk"], check=True)
        run = Command(
            environment, folder / "disk/run", folder / "log", *words_for(folder, judge, is_short=arguments.short)
        )
        faults = Faults(run, judge, folder, rng)
        kinds = rng.sample(list(faults.kinds), len(faults.kinds)) + rng.choices(list(faults.kinds), k=arguments.faults)
        try:
            run.start().wait_until(lambda: run.step > EVERY)
            for kind in arguments.only or (SHORT if arguments.short else kinds[: arguments.faults]):
                seconds[kind].append(round(faults.suffer(kind)))
                print(f"{kind}: {seconds[kind][-1]} s", file=sys.stderr, flush=True)
            epochs = run.step * PROMPTS // ROWS + 2
            faults.submit_again(signal.SIGTERM, f"epochs={epochs}")
            run.finish()
            steps, deadline = check_rows(run.output, epochs), time.monotonic() + 60
            while left := left_behind(faults):
                assert time.monotonic() < deadline, left
                time.sleep(0.5)
        finally:
            run.process.kill()
            print(*(it for it in run.log.splitlines() if " left" not in it[-6:]), sep="\n", file=sys.stderr)
            subprocess.run(["umount", "--lazy", folder / "disk"], check=True)
        judge.shutdown()
    print(json.dumps({"faults": sum(map(len, seconds.values())), "steps": steps, "recovery_s": seconds}))


if __name__ == "__main__":
    main()
