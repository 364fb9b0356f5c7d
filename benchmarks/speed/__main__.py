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

FIGURE_WIDTH_INCHES = 9
BAR_INCHES = 0.3
PANEL_MARGIN_INCHES = 0.6
AXIS_BEYOND_LONGEST_BAR = 1.15  # This leaves room for the number at the end of a bar.


class Benchmark(NamedTuple):
    measure: Callable
    """Takes a `Bench`, and yields a row for each case. A row is a dictionary of columns."""
    case_columns: tuple[str, ...]
    """The columns that say which case a row is of. They label its bar in the plot."""
    plotted_column: str


BENCHMARKS = {
    "whole_step": Benchmark(whole_step.measure, ("work", "system"), "tokens_per_s"),
    "tool_turns": Benchmark(whole_step.measure_with_a_tool, ("work", "system"), "tokens_per_s"),
    "stages": Benchmark(stages.measure, ("stage",), "median_s"),
    "overlap": Benchmark(overlap.measure, ("staleness",), "tokens_per_s"),
    "grid": Benchmark(grid.measure, ("engines", "workers"), "tokens_per_s"),
    "coordination": Benchmark(coordination.measure_by_replies, ("replies", "staleness"), "replies_per_s"),
    "replicas": Benchmark(coordination.measure_by_replicas, ("replicas",), "of_linear"),
    "learner": Benchmark(lambda bench: learner.measure(steps=bench.repeats), ("shared",), "sequence_tokens_per_s"),
    "start_up": Benchmark(start_up.measure, ("task",), "median_s"),
    "time_to_reward": Benchmark(time_to_reward.measure, ("reward", "system"), "seconds_to_target"),
}


def cell_text(value):
    """Returns the value as text. A float keeps three significant digits, so 1893.2 gives "1890"."""
    if not isinstance(value, float):
        return str(value)
    rounded = float(f"{value:.3g}")
    return f"{rounded:g}"


def markdown_table(title, rows):
    """Returns the rows as a table under a heading. A row that lacks a column has an empty cell there."""
    columns = []
    for row in rows:
        for column in row:
            if column not in columns:
                columns.append(column)
    lines = [columns, ["---"] * len(columns)]
    for row in rows:
        lines.append([cell_text(row.get(column, "")) for column in columns])
    return f"## {title}\n\n" + "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def plot(rows_by_benchmark, file):
    """Saves a picture that has a panel for each benchmark, with a horizontal bar for each row."""
    heights_in_bars = [len(rows) + 1 for rows in rows_by_benchmark.values()]
    height_inches = BAR_INCHES * sum(heights_in_bars) + PANEL_MARGIN_INCHES * len(heights_in_bars)
    figure = Figure(figsize=(FIGURE_WIDTH_INCHES, height_inches), layout="constrained")
    panels = figure.subplots(len(rows_by_benchmark), squeeze=False, height_ratios=heights_in_bars).flatten()
    for panel, (name, rows) in zip(panels, rows_by_benchmark.items(), strict=True):
        benchmark = BENCHMARKS[name]
        labels = []
        values = []
        for row in rows:
            labels.append(", ".join(f"{column}={row[column]}" for column in benchmark.case_columns))
            values.append(row[benchmark.plotted_column])
        bars = panel.barh(labels, values)
        panel.bar_label(bars, [cell_text(value) for value in values], padding=3)
        panel.set(title=name, xlabel=benchmark.plotted_column, xlim=(0, AXIS_BEYOND_LONGEST_BAR * max(values)))
        panel.invert_yaxis()
    figure.savefig(file)


def write_results(rows_by_benchmark, folder):
    """Writes all results into the folder: as JSON, as tables and as a picture."""
    (folder / "results.json").write_text(json.dumps(rows_by_benchmark, indent=1))
    tables = [markdown_table(name, rows) for name, rows in rows_by_benchmark.items()]
    (folder / "results.md").write_text("\n".join(tables))
    plot(rows_by_benchmark, folder / "results.png")


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="SETTING=VALUE", help="for each run, over the cpu profile")
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    parser.add_argument("--repeats", type=int, default=3, help="the steps or starts that count, in each case")
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 2], help="of engines and workers, in the grid")
    parser.add_argument("--seeds", type=int, default=8, help="how many, for the time to a reward")
    parser.add_argument("--output", type=Path, default=Path("build/speed"), help="on a cluster, a shared folder")
    arguments = parser.parse_args()
    if min(arguments.repeats, arguments.seeds, *arguments.sizes) < 1:
        parser.error("--repeats, --seeds and --sizes must be at least 1")

    bench = Bench(arguments.repeats, arguments.output.resolve(), arguments.settings, arguments.sizes, arguments.seeds)
    try:
        bench.gpus()  # This resolves the user's settings, so that a mistake in them shows before any run starts.
    except UsageError as error:
        parser.error(str(error))
    bench.output.mkdir(parents=True, exist_ok=True)

    rows_by_benchmark = {}
    earlier_results = bench.output / "results.json"
    if earlier_results.exists():  # A benchmark that does not run this time keeps its earlier rows.
        rows_by_benchmark = json.loads(earlier_results.read_text())
    for name in arguments.only:
        rows_by_benchmark[name] = []
        for row in BENCHMARKS[name].measure(bench):
            rows_by_benchmark[name].append(row)
            write_results(rows_by_benchmark, bench.output)  # After each row, so that a later failure loses nothing.
        print(markdown_table(name, rows_by_benchmark[name]), flush=True)


if __name__ == "__main__":
    main()
