import io

import pytest
from PIL import Image

from raylrl.records import Reply
from tests.support.local import said
from tests.support.messages import lines_naming
from tests.support.page import CHROMIUM, add_step, chromium, episode_of, new_run, opened, settled

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the path")]
HOSTILE = '</script><img src="http://127.0.0.1:9/x" onerror="document.title=1"><!-- $facts &amp;'


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def run(tmp_path):
    folder, picture = new_run(tmp_path / "first", seed=1), io.BytesIO()
    Image.new("RGB", (7, 3)).save(picture, "PNG")
    for step, text in ((0, "before"), (3, "after")):
        folder.add_samples(step, [episode_of("eval-0", "held", [text], [step])], "eval")
        folder.add_metrics({"step": step, "eval/reward": step, "eval/reward_stderr": 0.5})
    add_step(
        folder, 1, [episode_of("1-0", "one", ["a", "Needle too"], [0, 1]), episode_of("1-1", "two", ["b"], [None])]
    )
    drawn = {"info": {"chart.png": picture.getvalue()}, "verdict": HOSTILE, "metrics": {HOSTILE: 1}}
    add_step(folder, 2, [episode_of("2-0", HOSTILE, [HOSTILE, "c"], [5, 2], **drawn)])
    trajectory = episode_of("3-0", "sum", ["It is 5."], [1], advantage=0.5)
    (last,) = trajectory.replies
    last.earlier = [Reply("policy", "", "stop", prompt=said("sum"), versions=[0])]
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "add", "arguments": {"a": 2}}}]}
    last.prompt += [call, {"role": "tool", "name": "add", "content": "5"}]
    add_step(folder, 3, [trajectory])
    return folder.path


def page_of(raylrl, *runs):
    result = raylrl("view", *runs, f"output={runs[0].parent / 'page.html'}")
    assert result.status == 0, result.err
    return runs[0].parent / "page.html"


def filtered(page, **filters):
    for name in ("firstStep", "lastStep", "least", "most", "text"):
        page.fill(f"#filters [name={name}]", str(filters.get(name, "")))
    return settled(page).locator("#groups .reply:not(.unmatched) .written").all_text_contents()


def test_samples_are_filtered_by_step_reward_and_text_and_stay_text(browser, raylrl, run):
    with opened(browser, page_of(raylrl, run)) as page:
        assert filtered(page) == ["It is 5.", HOSTILE, "c", "Needle too", "a", "b"]
        assert page.locator("#groups .group").first.locator(".reply .turn .text").all_text_contents() == [
            'add({"a":2})',
            "5",
        ]
        assert page.evaluate("() => [...document.images].map((image) => image.naturalWidth)") == [7, 7]
        assert "1 token" in page.locator("#groups span").all_text_contents()
        assert filtered(page, firstStep=2, lastStep=2) == [HOSTILE, "c"]
        assert filtered(page, least=0.5, most=2) == ["It is 5.", "c", "Needle too"]
        assert filtered(page, text="needle") == ["Needle too"]
        assert page.locator("#groups .unmatched .written").all_text_contents() == ["a"]
        assert filtered(page, text="absent") == [] and page.title() == "first · raylrl"
        assert page.locator("#pairs .written").all_text_contents() == ["before", "after"]


def test_charts_hold_the_figures_and_concerns_are_said(browser, raylrl, run):
    with opened(browser, page_of(raylrl, run)) as page:
        drawn = page.wait_for_selector("#learning .js-plotly-plot").evaluate(
            "(plot) => plot.data.map((trace) => [trace.x, trace.y])"
        )
        assert drawn == [[[0, 3], [0, 3]], [[1, 2, 3], [0.5, 3.5, 1]]]
        assert HOSTILE in page.locator("figcaption").all_text_contents()
        assert lines_naming(page.inner_text("body"), "3 RL steps", "12 seconds")
        assert "Reward follows length" in page.inner_text("#concerns")
        busy = page.locator("figure", has_text="Busy and idle")
        busy.scroll_into_view_if_needed()
        assert busy.locator(".js-plotly-plot").evaluate("(plot) => [plot.data[0].y, plot.data[0].x]") == [
            ["learner", "policy"],
            [0.25, 0.5],
        ]


def test_runs_are_compared(browser, raylrl, run):
    other = new_run(run.parent / "<b>second", seed=2)
    add_step(other, 1, [episode_of("1-0", "q", ["other"], [9])])
    with opened(browser, page_of(raylrl, run, other.path)) as page:
        page.wait_for_selector("#learning .legendtext")
        assert page.locator("#learning figure").first.locator(".legendtext").last.text_content() == "<b>second: policy"
        assert page.locator("#settings td").all_text_contents() == ["seed", "1", "2"]
        page.select_option("#run", index=1)
        assert filtered(page) == ["other"]
