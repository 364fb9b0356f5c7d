"""Does each task train outside the checkout? python -m benchmarks.installed OUTPUT [wheel|git] [TASK ...]

Builds a wheel of the last commit, or takes its git URL, and installs that in a new environment, which borrows this
one's dependencies. Each task then trains two steps of a tiny random model, from an empty folder, under
scripts/loopback. The runs stay in OUTPUT.
"""

import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from pathlib import Path

from raylrl.commands.selftest.tiny import save, tiny_model
from raylrl.tasks.loading import BUILT_IN, TaskCode
from tests.support.processes import ROOT
from tests.support.runs import lines_of, tiny

SHORT = "profile=cpu steps=2 warmup.steps=1 batch.prompts=2 batch.refills=0 eval.max_rows=2 reward_model.max_rows=4"


def installed(way, folder):
    venv.create(folder / "venv")
    python, source = folder / "venv/bin/python", f"git+{ROOT.as_uri()}"
    pip = [sys.executable, "-m", "pip", "--quiet"]
    if way == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", folder, source], check=True)
        (source,) = folder.glob("*.whl")
    subprocess.run([*pip, "--python", python, "install", "--no-deps", source], check=True)
    (packages,) = folder.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))  # Its own .pth files are not read.
    return python.with_name("raylrl")


def words_for(task, folder):
    words = [it for name in TaskCode.find(task).load().policies for it in tiny(folder / "model", name)]
    if task == "prompts":
        (folder / "rows.csv").write_text("Prompt;Completion\n" + "".join(f"Say {it};{it}\n" for it in range(20)))
        (folder / "mine.py").write_text("def short(completions): return [-len(it) for it in completions]")
        words += [f"data.train={folder / 'rows.csv'}", f"reward={folder / 'mine.py'}:short"]
    return [*SHORT.split(), *["warmup.steps=0"] * (task in ("tldr", "arxiv", "rlaif", "gsm8k", "code")), *words]


def main(output, way="wheel", *tasks):
    environment = {name: it for name, it in os.environ.items() if name != "PYTHONPATH"}
    with tempfile.TemporaryDirectory() as scratch:
        raylrl = installed(way, folder := Path(scratch))
        save(tiny_model(), folder / "model")
        for task in tasks or BUILT_IN:
            run, started = Path(output, way, task).resolve(), time.monotonic()
            command = [ROOT / "scripts/loopback", raylrl, "run", f"task={task}", *words_for(task, folder)]
            subprocess.run([*command, f"output={run}"], cwd=tempfile.mkdtemp(dir=folder), env=environment, check=True)
            assert len(lines_of(run)[1]) == 2 and (run / "report.html").exists() and any((run / "final").iterdir())
            print(json.dumps({"way": way, "task": task, "seconds": round(time.monotonic() - started)}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
