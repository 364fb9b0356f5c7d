"""Chart programs per second: the sandbox, against starting Python for each.

    python benchmarks/sandbox.py [--programs 60] [--concurrency 2]

Both sides run Text2Chart's synthetic programs, and end with a PNG of each. Exits 1 below 3 times as fast.
"""

import argparse
import asyncio
import json
import os
import sys
import tempfile
import time
from pathlib import Path

from raylrl.actors.sandbox import ENVIRONMENT, SandboxService
from raylrl.config.settings import Settings
from raylrl.tasks.text2chart.task import SYNTHETIC_ROWS

MIN_SPEEDUP = 3


async def in_new_python(code, files):
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        code = code.replace("plt.show()", "plt.savefig('chart.png')")
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-c", code, cwd=folder, env=os.environ | ENVIRONMENT
        )
        return await process.wait() == 0 and Path(folder, "chart.png").exists()


async def per_second(run, rows, concurrency):
    slots = asyncio.Semaphore(concurrency)

    async def one(row):
        async with slots:
            if not await run(row["code"], {row["csv-name"]: row["data-table"].encode()}):
                raise SystemExit(f"{row['id']} drew no chart.")

    await one(rows[0])  # Untimed: it fills the font cache.
    started = time.monotonic()
    await asyncio.gather(*map(one, rows))
    return len(rows) / (time.monotonic() - started)


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=60)
    parser.add_argument("--concurrency", type=int, default=2)
    arguments = parser.parse_args()
    rows = [json.loads(line) for line in SYNTHETIC_ROWS.read_text().splitlines()][: arguments.programs]
    service = SandboxService(Settings(sandbox={"concurrency": arguments.concurrency}))
    await service.start()

    async def in_sandbox(code, files):
        return (await service.run(code, files)).figures

    ours, plain = [await per_second(run, rows, arguments.concurrency) for run in (in_sandbox, in_new_python)]
    service.close()
    print(json.dumps({"sandbox": round(ours, 2), "new_python": round(plain, 2), "speedup": round(ours / plain, 2)}))
    return 0 if ours >= MIN_SPEEDUP * plain else 1


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
