"""What a run gains when sampling overlaps with learning, as it does with a `staleness` above 0.

The replies have uneven lengths, and the scripted judge takes as long as the rest of a step.
"""

from pathlib import Path
from statistics import median

from benchmarks.speed.work import Work
from tests.support.judge import Answer, ScriptedJudge

WORK = Work(prompts=4, group_size=4, prompt_tokens=64, new_tokens=64)
TASK = Path(__file__).parent / "tasks/uneven.py"


def measure(bench):
    """Yields a row for each staleness. Its `speedup` is over the run with a staleness of 0."""
    with ScriptedJudge() as judge:
        run_with_instant_judge = _time_steps(bench, judge, staleness=0, judge_s=0)
        judge_s = median(run_with_instant_judge.seconds())
        tokens_per_s_by_staleness = {}
        for staleness in (0, 1, 2):
            run = _time_steps(bench, judge, staleness, judge_s)
            rates = bench.token_rates(run)
            tokens_per_s_by_staleness[staleness] = rates["tokens_per_s"]
            speedup = rates["tokens_per_s"] / tokens_per_s_by_staleness[0]
            yield {"staleness": staleness, "judge_s": judge_s, **rates, **run.idle_shares(), "speedup": speedup}
        judge.shutdown()


def _time_steps(bench, judge, staleness, judge_s):
    """Returns the steps of a run in which the judge takes `judge_s` for each call, and keeps the run's timeline."""
    judge.script = lambda request: Answer('{"score": 1}', delay_s=judge_s)
    steps_per_cycle = 1 + staleness  # Long and short steps alternate, so only whole cycles give a fair mean.
    return bench.time_steps(
        WORK,
        bench.repeats * steps_per_cycle,
        f"models.judge.url={judge.url}",
        "models.judge.timeout_s=3600",
        staleness=staleness,
        task=TASK,
        timeline=f"timeline-staleness-{staleness}.json",
    )
