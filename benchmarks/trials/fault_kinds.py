"""The faults that `faults.py` puts a run through, and how to tell that the run has recovered from one.

The *driver* is the process of `raylrl run`. A *role* is one kind of Ray actor that works for it, such as an engine or
the learner. Only descendants of the present process are ever signalled.
"""

import contextlib
import json
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import psutil

from tests.support.commands import descendants, live_actors
from tests.support.judge import Answer

STALENESS = 1
CHECKPOINT_EVERY = 5
OUTAGE_S = 5
# For each role, a part of the name under which Ray lists its actors.
ACTOR_NAMES = {
    "engine": "engine of policy",
    "hosted judge": "engine of critic",
    "scorer": "The scorer",
    "sandbox": "The sandbox",
    "rollout worker": "A rollout worker",
    "judge's client": "The client of judge",
    "learner": "RayTrainWorker",
}
ROLES_THAT_OUTLIVE_A_LEARNER = ("hosted judge", "scorer", "sandbox")
KINDS_THAT_COST_NO_PROCESS = ("judge fails", "judge hangs", "disk full")


def healthy_verdict(request):
    """Returns the scripted judge's answer while nothing is wrong: a score from 0 to 3 that follows from the request."""
    return json.dumps({"score": len(str(request)) % 4})


class Faults:
    """Inflicts faults on a run. `run` is its `Command`, `judge` its scripted judge, and `folder` has its rows."""

    def __init__(self, run, judge, folder, rng):
        self._run = run
        self._judge = judge
        self._rng = rng
        self.signalled_processes = []
        """Every role's process that was killed or frozen. None of them may be left at the end."""
        self.inflict_by_kind = {}
        for role in ACTOR_NAMES:
            self.inflict_by_kind[f"{role} killed"] = partial(self._signal_role, role, signal.SIGKILL)
            self.inflict_by_kind[f"{role} frozen"] = partial(self._signal_role, role, signal.SIGSTOP)
        self.inflict_by_kind |= {
            "engine's node removed": partial(self._remove_node, "engine"),
            "learner's node removed": partial(self._remove_node, "learner"),
            "learner's node drained": self._drain_learners_node,
            "receiver dies mid-broadcast": (folder / "arm").touch,  # faulty_task.py looks for this file.
            "judge fails": partial(self._break_judge, Answer("on fire", status=500)),
            "judge hangs": partial(self._break_judge, Answer(delay_s=OUTAGE_S)),
            "disk full": self._fill_disk,
            "driver killed": partial(self.restart_driver, signal.SIGKILL),
            "driver terminated": partial(self.restart_driver, signal.SIGTERM),
        }

    def inflict_and_recover(self, kind):
        """Inflicts one fault, and returns the seconds until the run has recovered.

        The run has recovered once every role is back, and it has come further than the episodes that it had in hand
        could take it. This method returns only later, when the run has also passed its next checkpoint.
        """
        run = self._run
        started_at = time.monotonic()
        log_offset = len(run.log)
        lasting_pids = set()
        for role in ROLES_THAT_OUTLIVE_A_LEARNER:
            lasting_pids.update(actor["pid"] for actor in self._actors_of(role))

        self.inflict_by_kind[kind]()
        step_at_fault = run.step
        run.wait_until(lambda: _are_all_roles_back(kind, run.log[log_offset:]))
        furthest_step = max(step_at_fault, run.step)  # A restart takes the run back to its last checkpoint.
        run.wait_until(lambda: run.step > furthest_step + STALENESS + 1)
        seconds = time.monotonic() - started_at

        run.wait_until(lambda: run.step > furthest_step + CHECKPOINT_EVERY + 1)
        if kind in ("learner killed", "learner frozen"):
            assert "The learners start again" in run.log[log_offset:]
            assert lasting_pids <= {actor["pid"] for actor in live_actors(run.environment)}
        return seconds

    def restart_driver(self, signal_number, *further_settings):
        """Ends the driver with the signal, and gives its command again. On SIGTERM it must first save its last step."""
        run = self._run
        step_before = run.step
        run.process.send_signal(signal_number)
        run.process.wait(timeout=120)
        if signal_number == signal.SIGTERM:
            assert (run.output / f"checkpoints/step-{run.step:06}/checkpoint.json").exists()
            assert run.step >= step_before
            assert run.process.returncode == 1
        run.start(*further_settings)

    def _actors_of(self, role):
        return [actor for actor in live_actors(self._run.environment) if ACTOR_NAMES[role] in actor["name"]]

    def _random_actor(self, role):
        return self._rng.choice(sorted(self._actors_of(role), key=lambda actor: actor["pid"]))

    def _random_process(self, role):
        process_by_pid = descendants()
        return process_by_pid[self._random_actor(role)["pid"]]

    def _signal_role(self, role, signal_number):
        process = self._random_process(role)
        self.signalled_processes.append(process)
        process.send_signal(signal_number)

    def _remove_node(self, role):
        """Kills a node that the role is on. On this local cluster, a node is a raylet process with its descendants."""
        raylet = self._random_process(role).parent()
        assert "raylet" in raylet.name()
        for process in [raylet, *raylet.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def _drain_learners_node(self):
        """Tells Ray that one of the learner's nodes will go in two minutes, as a cloud does for a spot instance."""
        command = [
            Path(sys.executable).with_name("ray"),
            "drain-node",
            f"--node-id={self._random_actor('learner')['node_id']}",
            "--deadline-remaining-seconds=120",
            "--reason=DRAIN_NODE_REASON_PREEMPTION",
            "--reason-message=spot",
        ]
        subprocess.run(command, env=self._run.environment, check=True)

    def _break_judge(self, answer):
        """Has the judge give this answer to every request, for one outage."""
        log_offset = len(self._run.log)
        self._judge.script = lambda request: answer
        self._sit_out_outage("judge is down", log_offset)
        self._judge.script = healthy_verdict

    def _fill_disk(self):
        """Fills the run's disk for one outage.

        The run deletes a checkpoint that it could not finish, and goes on. So a thread takes any room that it frees.
        """
        ballast_file = self._run.output.with_name("ballast")
        is_over = threading.Event()

        def keep_disk_full():
            with ballast_file.open("wb", buffering=0) as ballast:
                while not is_over.is_set():
                    try:
                        ballast.write(bytes(4096))
                    except OSError:
                        time.sleep(0.001)

        log_offset = len(self._run.log)
        filler = threading.Thread(target=keep_disk_full, daemon=True)
        filler.start()
        self._sit_out_outage("No space left on device. The run waits", log_offset)
        is_over.set()
        filler.join()
        ballast_file.unlink()

    def _sit_out_outage(self, message, log_offset):
        """Waits until the log has the message after `log_offset`, and then OUTAGE_S, in which no step may be made."""
        self._run.wait_until(lambda: message in self._run.log[log_offset:])
        time.sleep(1)  # A step that was under way may still end.
        step = self._run.step
        time.sleep(OUTAGE_S - 1)
        assert self._run.step == step


def _are_all_roles_back(kind, log):
    """Returns whether the run's log, from the fault on, says that every role that was lost is running again."""
    has_restarted = "start again" in log or "Resuming" in log
    if has_restarted:
        return "Writing to" in log  # A run prints this when it is about to take steps.
    if kind in KINDS_THAT_COST_NO_PROCESS:
        return True
    lost_replicas = log.count("It is being replaced")
    replaced_replicas = log.count("has been replaced")
    return 0 < lost_replicas <= replaced_replicas
