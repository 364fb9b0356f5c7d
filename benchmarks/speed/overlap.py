"""What overlap gains, with replies of uneven lengths and a judge that takes as long as the rest of a step."""

from pathlib import Path
from statistics import median

from benchmarks.speed.work import Work
from tests.support.judge import Answer, ScriptedJudge

WORK, TASK = Work(4, 4, 64, 64), Path(__file__).parent / "tasks/uneven.py"


def measure(bench):
    with ScriptedJudge() as judge:

        def run(staleness, delay_s):
            judge.script = lambda request: Answer('{"score": 1}', delay_s=delay_s)
            words = f"models.judge.url={judge.url}", "models.judge.timeout_s=3600"
            steps = bench.repeats * (1 + staleness)  # Whole cycles of its long and short steps.
            timeline = f"timeline-staleness-{staleness}.json"
            return bench.timed(WORK, steps, *words, staleness=staleness, task=TASK, timeline=timeline)

        judge_s, rates = median(run(0, 0).seconds()), []
        for staleness in (0, 1, 2):
            rates.append(bench.rates(found := run(staleness, judge_s)))
            speedup = rates[-1]["tokens_per_s"] / rates[0]["tokens_per_s"]
            yield {"staleness": staleness, "judge_s": judge_s, **rates[-1], **found.idle(), "speedup": speedup}
        judge.shutdown()
