"""Measures how many chart programs the sandbox runs each second, beside starting a new Python for each program.

    python -m benchmarks.sandbox [--programs 60] [--concurrency 2]

Both ways run the synthetic programs of the Text2Chart task, and end with a PNG of each. The exit status is 1 unless the
sandbox is at least three times as fast.
"""

import argparse
import asyncio
import json
import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from raylrl.actors.sandbox import PROGRAM_ENVIRONMENT, SandboxService
from raylrl.config.settings import Settings
from raylrl.tasks.text2chart.task import SYNTHETIC_ROWS

MIN_SPEEDUP = 3


async def draw_in_sandbox(sandbox, code, files):
    """Runs the program beside the `files`, which are bytes by name. Returns whether it drew a chart."""
    result = await sandbox.run(code, files)
    return bool(result.figures)


async def draw_in_new_python(code, files):
    """Does what `draw_in_sandbox` does, in a new and unconfined process with the sandbox's environment variables."""
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        code = code.replace("plt.show()", "plt.savefig('chart.png')")
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-c", code, cwd=folder, env=os.environ | PROGRAM_ENVIRONMENT
        )
        status = await process.wait()
        return status == 0 and Path(folder, "chart.png").exists()


async def charts_per_second(draw, rows, concurrency):
    """Has `draw` run each row's program on the row's table, `concurrency` at a time, and returns the rate."""
    free_slots = asyncio.Semaphore(concurrency)

    async def draw_row(row):
        files = {row["csv-name"]: row["data-table"].encode()}
        async with free_slots:
            has_chart = await draw(row["code"], files)
        if not has_chart:
            raise SystemExit(f"{row['id']} drew no chart.")

    await draw_row(rows[0])  # This one is not timed, as it fills matplotlib's cache of fonts.
    started_at = time.monotonic()
    await asyncio.gather(*(draw_row(row) for row in rows))
    return len(rows) / (time.monotonic() - started_at)


async def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--programs", type=int, default=60)
    parser.add_argument("--concurrency", type=int, default=2)
    arguments = parser.parse_args()
    lines = SYNTHETIC_ROWS.read_text().splitlines()[: arguments.programs]
    rows = [json.loads(line) for line in lines]

    sandbox = SandboxService(Settings(sandbox={"concurrency": arguments.concurrency}))
    await sandbox.start()
    sandbox_rate = await charts_per_second(partial(draw_in_sandbox, sandbox), rows, arguments.concurrency)
    new_python_rate = await charts_per_second(draw_in_new_python, rows, arguments.concurrency)
    sandbox.close()

    speedup = sandbox_rate / new_python_rate
    result = {"sandbox": round(sandbox_rate, 2), "new_python": round(new_python_rate, 2), "speedup": round(speedup, 2)}
    print(json.dumps(result))
    return 0 if speedup >= MIN_SPEEDUP else 1


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
