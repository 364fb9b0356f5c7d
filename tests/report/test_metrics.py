from collections import Counter

from raylrl import Episode, Reply
from raylrl.records import Usage
from raylrl.report.metrics import policy_metrics, source_metrics, usage_metrics, with_episode_counters


def test_a_tasks_metric_with_one_of_our_names_is_kept_beside_ours():
    task_metrics = {"reward": 5, "loss": 6, "value": 7, "rows": 8}
    episode = Episode(
        "", "", {}, [Reply("policy", "", "stop", reward=1, versions=[0], metrics=task_metrics)], source="data.train.a"
    )
    metrics = policy_metrics("policy", [episode], 1, taken=["policy/value"])
    names = "reward", "task/reward", "task/loss", "task/value", "rows"
    assert [metrics[f"policy/{name}"] for name in names] == [1, 5, 6, 7, 8]
    of_source = source_metrics([episode], ["policy"])
    assert [of_source[f"source/a/{name}"] for name in ("reward", "task/reward", "rows", "task/rows")] == [1, 5, 1, 8]


def test_a_counter_with_one_of_our_names_does_not_replace_ours():
    episodes = [Episode("", "", {}, [], Counter(step=2, own=1))] * 2
    assert with_episode_counters({"step": 7}, episodes) == {"step": 7, "task/step": 4, "own": 2}


def test_a_steps_usage_is_the_sum_of_its_episodes_and_leaves_theirs_unchanged():
    def episodes():
        usages = (Usage(calls=count, latencies_s=[count], failures=Counter(refused=count)) for count in (1, 3))
        return [Episode("", "", {}, [], usage={"judge": usage}) for usage in usages]

    given = episodes()
    metrics = usage_metrics(given)
    assert [metrics[f"judge/{name}"] for name in ("calls", "latency_s", "failures/refused")] == [4, 2, 4]
    assert given == episodes()
