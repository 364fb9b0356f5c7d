import pytest

from raylrl.tasks.text2chart.code import extract_program, reply_after_prefill
from tests.support.local import job_of

IMPORTS = "import matplotlib.pyplot as plt\nimport pandas as pd\nimport numpy as np\n"
PREFILL = job_of(task="text2chart").task.prompts["coder_prefill"]
PLOT = "plt.plot([1])\nplt.show()"


@pytest.mark.parametrize(
    "text",
    [
        "\nplt.plot([1])\nplt.show()\n```\nThis draws a line:\n```python\nprint(2)\n```",
        "\nplt.plot([1])\n```",
        "\nplt.plot([1])```",
        "plt.plot([1])",
        "\nplt.plot([1])```\nThis draws:\n```python\nprint(2)\n```",
        "\nplt.plot([1])\n``` This draws a line.",
        "\nplt.plot([1])\n```\nIt prints:\n```\n2\n```",
        "Here it is:\n```\nplt.plot([1])\n```",
        "\r\nplt.plot([1])\r\nplt.show()\r\n```\r\n",
        "\nplt.plot([1])\nplt.show()  # Done.\nplt.plot([2])\nplt.show()",
        "\nplt.plot([1])\n“””\nSome prose.",
        "Here it is:\n```python\nplt.plot([1])\n```",
        "```\nplt.plot([1])\n```",
        "“””python\nplt.plot([1])\n“””",
    ],
)
def test_the_program_is_the_fenced_code_with_the_imports_up_to_the_first_show(text):
    assert extract_program(PREFILL, text) == IMPORTS + PLOT


@pytest.mark.parametrize(
    "body",
    [
        'import matplotlib as mpl\nnote = """python <plots>"""\nplt.show()',
        "def draw():\n    plt.plot([1])\n    plt.show()\ndraw()",
        "print('plt.show()')\nplt.plot([1])\nplt.show()",
    ],
)
def test_valid_code_is_not_corrupted(body):
    assert extract_program(PREFILL, f"\n{body}\n```") == IMPORTS + body


def test_only_missing_imports_are_added_and_not_before_a_future_import():
    future = "from __future__ import annotations\n"
    assert extract_program("", f"{future}import numpy as np\n{PLOT}") == future + IMPORTS + PLOT


@pytest.mark.parametrize("prefill", [PREFILL, "", "Here is the program:"])
def test_a_demonstration_gives_back_its_program(prefill):
    assert extract_program(prefill, reply_after_prefill(prefill, IMPORTS + PLOT)) == IMPORTS + PLOT
