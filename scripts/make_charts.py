"""Writes the synthetic rows of task=text2chart, in the layout of the Text2Chart31 data set.

A language model wrote the templates. To write the rows again:

    python scripts/make_charts.py > raylrl/tasks/text2chart/charts.jsonl
"""

import itertools
import json
import random
from collections.abc import Iterator

ROWS = 300
LINES_PER_TABLE = 5
MAX_AMOUNT = 20

# Each table's name, with the names of its x column and its y column.
TABLES = {
    "shop": ("month", "sales"),
    "farm": ("year", "harvest"),
    "city": ("day", "rain"),
    "clinic": ("week", "visits"),
    "plant": ("hour", "power"),
    "school": ("grade", "pupils"),
    "port": ("season", "cargo"),
    "track": ("lap", "speed"),
}
COLOURS = ["red", "blue", "green", "orange", "purple", "gray"]
COLOUR_MAPS = ["viridis", "plasma", "magma", "cool", "hot", "winter"]

# Each type of chart, with its category, its description, and the code that plots it from the DataFrame `df`.
CHARTS = {
    "line": ("pairwise", "A {colour} line chart of {y} by {x}", "plt.plot(df.{x}, df.{y}, color='{colour}')"),
    "bar": ("pairwise", "A {colour} bar chart of {y} by {x}", "plt.bar(df.{x}, df.{y}, color='{colour}')"),
    "scatter": ("pairwise", "A {colour} scatter plot of {y} by {x}", "plt.scatter(df.{x}, df.{y}, color='{colour}')"),
    "histogram": ("statistical", "A {colour} histogram of {y}", "plt.hist(df.{y}, color='{colour}')"),
    "heatmap": ("gridded", "A {colour_map} heatmap of the table", "plt.imshow(df, cmap='{colour_map}')"),
    "contour": ("gridded", "A {colour_map} contour plot of the table", "plt.contour(df, cmap='{colour_map}')"),
    "3D line": (
        "3D/volumetric",
        "A {colour} 3D line of {y} by {x}",
        "plt.axes(projection='3d').plot(df.{x}, df.{y}, color='{colour}')",
    ),
}


def make_rows(rng: random.Random) -> Iterator[dict[str, str]]:
    """Yields rows that each have a different combination of a table, a type of chart and a colour."""
    combinations = list(itertools.product(TABLES, CHARTS, range(len(COLOURS))))
    for number, (table, chart_type, colour_index) in enumerate(rng.sample(combinations, ROWS), start=1):
        x_column, y_column = TABLES[table]
        category, description_template, plot_template = CHARTS[chart_type]
        fields = {
            "x": x_column,
            "y": y_column,
            "colour": COLOURS[colour_index],
            "colour_map": COLOUR_MAPS[colour_index],
        }
        code_lines = [
            "import matplotlib.pyplot as plt",
            "import pandas as pd",
            f"df = pd.read_csv('{table}.csv')",
            plot_template.format(**fields),
            "plt.show()",
        ]
        yield {
            "id": f"chart-{number}",
            "description": f"{description_template.format(**fields)}, from {table}.csv.",
            "code": "\n".join(code_lines),
            "csv-name": f"{table}.csv",
            "data-table": make_csv(x_column, y_column, rng),
            "plot-category": category,
            "plot-type": chart_type,
        }


def make_csv(x_column: str, y_column: str, rng: random.Random) -> str:
    """Returns a small table, in which x counts up from 1 and y is random."""
    text = f"{x_column},{y_column}\n"
    for step in range(1, LINES_PER_TABLE + 1):
        text += f"{step},{rng.randint(1, MAX_AMOUNT)}\n"
    return text


if __name__ == "__main__":
    for row in make_rows(random.Random(0)):
        print(json.dumps(row))
