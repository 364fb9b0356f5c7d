"""Writes Text2Chart's synthetic rows, in the layout of Text2Chart31. The templates are model-written.

python scripts/make_charts.py > raylrl/tasks/text2chart/charts.jsonl
"""

import itertools
import json
import random

ROWS = 300

# file: (a column of steps, a column of amounts)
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

# type: (category, description, the code after the table is read)
CHARTS = {
    "line": ("pairwise", "A {c} line chart of {y} by {x}", "plt.plot(df.{x}, df.{y}, color='{c}')"),
    "bar": ("pairwise", "A {c} bar chart of {y} by {x}", "plt.bar(df.{x}, df.{y}, color='{c}')"),
    "scatter": ("pairwise", "A {c} scatter plot of {y} by {x}", "plt.scatter(df.{x}, df.{y}, color='{c}')"),
    "histogram": ("statistical", "A {c} histogram of {y}", "plt.hist(df.{y}, color='{c}')"),
    "heatmap": ("gridded", "A {m} heatmap of the table", "plt.imshow(df, cmap='{m}')"),
    "contour": ("gridded", "A {m} contour plot of the table", "plt.contour(df, cmap='{m}')"),
    "3D line": (
        "3D/volumetric",
        "A {c} 3D line of {y} by {x}",
        "plt.axes(projection='3d').plot(df.{x}, df.{y}, color='{c}')",
    ),
}


def rows(rng):
    choices = rng.sample(list(itertools.product(TABLES, CHARTS, range(len(COLOURS)))), ROWS)
    for number, (table, kind, colour) in enumerate(choices, 1):
        (x, y), (category, description, code) = TABLES[table], CHARTS[kind]
        names = {"x": x, "y": y, "c": COLOURS[colour], "m": COLOUR_MAPS[colour]}
        imports = "import matplotlib.pyplot as plt\nimport pandas as pd"
        yield {
            "id": f"chart-{number}",
            "description": f"{description.format(**names)}, from {table}.csv.",
            "code": f"{imports}\ndf = pd.read_csv('{table}.csv')\n{code.format(**names)}\nplt.show()",
            "csv-name": f"{table}.csv",
            "data-table": f"{x},{y}\n" + "".join(f"{step},{rng.randint(1, 20)}\n" for step in range(1, 6)),
            "plot-category": category,
            "plot-type": kind,
        }


if __name__ == "__main__":
    for row in rows(random.Random(0)):
        print(json.dumps(row))
