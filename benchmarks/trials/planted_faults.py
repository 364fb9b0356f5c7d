"""Shows that each check of `raylrl selftest` can fail, by running the checks on copies of raylrl with a line broken.

    python -m benchmarks.planted_faults [NUMBER ...]

A NUMBER picks one of the TRIALS in tests/support/planted_faults.py, counted from 0. The program prints the result of
each check that a fault was planted for, and exits with status 1 unless all of those checks failed.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import ROOT
from tests.support.planted_faults import TRIALS


def selftest_with_faults(trial):
    """Runs the self-test on a copy of raylrl with the trial's edits. Returns each check's result by its name."""
    with tempfile.TemporaryDirectory() as folder:
        package = shutil.copytree(ROOT / "raylrl", Path(folder, "raylrl"))
        for edit in trial.edits:
            source = (package / edit.file).read_text()
            assert source.count(edit.old) == 1, f"{edit.file} must have {edit.old!r} exactly once."
            (package / edit.file).write_text(source.replace(edit.old, edit.new))

        command = [sys.executable, "-m", "raylrl", "selftest", f"only={trial.groups}"]
        process = subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": folder}, stdout=sys.stderr)
        results = json.loads(Path(folder, "raylrl-selftest.json").read_text())["checks"]

    has_failed = any(result["status"] == "failed" for result in results)
    assert process.returncode == (1 if has_failed else 0)
    return {result["check"]: result for result in results}


def main():
    trials = TRIALS
    if sys.argv[1:]:
        trials = [TRIALS[int(number)] for number in sys.argv[1:]]

    were_all_noticed = True
    for trial in trials:
        results = selftest_with_faults(trial)
        for check in trial.failing_checks:
            print(json.dumps(results[check]), flush=True)
            if results[check]["status"] != "failed":
                were_all_noticed = False
    return 0 if were_all_noticed else 1


if __name__ == "__main__":
    sys.exit(main())
