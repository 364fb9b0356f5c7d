"""Runs the speed benchmarks, and writes results.json, results.md, plots and timelines. See docs/measurements.md."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from benchmarks.speed import coordination, grid, learner, overlap, stages, start_up, time_to_reward, whole_step
from benchmarks.speed.bench import Bench
from raylrl.errors import UsageError


class Benchmark(NamedTuple):
    measure: Callable
    cases: tuple[str, ...]
    headline: str


BENCHMARKS = {
    "whole_step": Benchmark(whole_step.measure, ("work", "system"), "tokens_per_s"),
    "tool_turns": Benchmark(whole_step.with_a_tool, ("work", "system"), "tokens_per_s"),
    "stages": Benchmark(stages.measure, ("stage",), "median_s"),
    "overlap": Benchmark(overlap.measure, ("staleness",), "tokens_per_s"),
    "grid": Benchmark(grid.measure, ("engines", "workers"), "tokens_per_s"),
    "coordination": Benchmark(coordination.by_replies, ("replies", "staleness"), "replies_per_s"),
    "replicas": Benchmark(coordination.by_replicas, ("replicas",), "of_linear"),
    "learner": Benchmark(lambda bench: learner.measure(bench.repeats), ("shared",), "sequence_tokens_per_s"),
    "start_up": Benchmark(start_up.measure, ("task",), "median_s"),
    "time_to_reward": Benchmark(time_to_reward.measure, ("reward", "system"), "seconds_to_target"),
}


def table(name, rows):
    columns = list(dict.fromkeys(key for row in rows for key in row))
    lines = [columns, ["---"] * len(columns), *([_shown(row.get(it, "")) for it in columns] for row in rows)]
    return f"## {name}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def plot(results, file):
    heights = [len(rows) + 1 for rows in results.values()]
    figure = Figure(figsize=(9, 0.3 * sum(heights) + 0.6 * len(heights)), layout="constrained")
    panels = figure.subplots(len(results), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (name, rows) in zip(panels, results.items(), strict=True):
        _, cases, headline = BENCHMARKS[name]
        labels, values = [", ".join(f"{it}={row[it]}" for it in cases) for row in rows], [it[headline] for it in rows]
        axes.bar_label(axes.barh(labels, values), list(map(_shown, values)), padding=3)
        axes.set(title=name, xlabel=headline, xlim=(0, 1.15 * max(values)))
        axes.invert_yaxis()
    figure.savefig(file)


def write(results, folder):
    (folder / "results.json").write_text(json.dumps(results, indent=1))
    (folder / "results.md").write_text("\n".join(table(*it) for it in results.items()))
    plot(results, folder / "results.png")


def _shown(value):
    return f"{float(f'{value:.3g}'):g}" if isinstance(value, float) else str(value)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="SETTING=VALUE", help="for each run, over the cpu profile")
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    parser.add_argument("--repeats", type=int, default=3, help="the steps or starts that count, in each case")
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 2], help="of engines and workers, in the grid")
    parser.add_argument("--seeds", type=int, default=8, help="how many, for the time to a reward")
    parser.add_argument("--output", type=Path, default=Path("build/speed"), help="on a cluster, a shared folder")
    asked = parser.parse_args()
    if min(asked.repeats, asked.seeds, *asked.sizes) < 1:
        parser.error("--repeats, --seeds and --sizes must be at least 1")
    bench = Bench(asked.repeats, asked.output.resolve(), asked.settings, asked.sizes, asked.seeds)
    earlier = bench.output / "results.json"
    try:
        bench.gpus()
    except UsageError as error:
        parser.error(str(error))
    bench.output.mkdir(parents=True, exist_ok=True)
    results = json.loads(earlier.read_text()) if earlier.exists() else {}
    for name in asked.only:
        results[name] = []
        for row in BENCHMARKS[name].measure(bench):
            results[name].append(row)
            write(results, bench.output)  # So that a later failure loses nothing.
        print(table(name, results[name]), flush=True)


if __name__ == "__main__":
    main()
