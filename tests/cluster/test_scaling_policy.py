"""The scaler's decisions, over a made-up clock."""

from dataclasses import replace

from raylrl.cluster.pool import PoolStats
from raylrl.cluster.scaling_policy import LoadSnapshot, ScalingPolicy
from raylrl.config.infrastructure import ClusterSettings


def play(load, seconds, *, start_s=10, size=1, step_s=10, left_s=1e9, has_nodes=True):
    """`load(second, sizes)` gives the replicas that each pool's work would fill, and whether the learner has work."""
    scaler = ScalingPolicy(ClusterSettings(), {"policy": (1, 4), "judge": (1, 4)})
    pools = {name: PoolStats(serving=size, start_s=start_s) for name in ("policy", "judge")}
    learning_s = 0
    arrivals = {}
    changes = []
    for second in range(seconds):
        needs, is_learning = load(second, {name: pool.serving for name, pool in pools.items()})
        learning_s += is_learning
        for name, pool in pools.items():
            if has_nodes and arrivals.get(name) == second:
                pool.serving = pool.serving + pool.pending
                pool.pending = 0
            need = needs.get(name, 0)
            pool.busy_s += need > 0
            pool.needed_replica_s += need
            pool.queued_s += need > pool.serving
            pool.queued_with_one_fewer_s += need > pool.serving - 1
        now = LoadSnapshot(second, learning_s, {name: replace(pool) for name, pool in pools.items()})
        for change in scaler.decide(now, last_step_s=step_s, this_step_s=second % step_s, left_s=left_s):
            pool = pools[change.pool]
            arrivals[change.pool] = second + start_s
            pool.pending = max(change.replicas - pool.serving, 0)
            pool.serving = min(pool.serving, change.replicas)
            changes.append((second, change.pool, change.replicas))
    return changes


def sizes(changes):
    return [(name, size) for _, name, size in changes]


def test_a_pool_grows_to_its_load_and_no_further_and_shrinks_when_that_ends():
    changes = play(lambda second, _: ({"policy": 2.5 if second < 500 else 0.5}, False), 1500)
    assert sizes(changes) == [("policy", 2), ("policy", 3), ("policy", 2), ("policy", 1)]
    assert changes[0][0] == 30 and changes[2][0] > 600


def test_only_the_pool_in_which_work_queues_longest_grows():
    changes = play(lambda second, _: ({"policy": 9 * (second % 10 < 3), "judge": 9}, False), 600)
    assert sizes(changes) == [("judge", 2), ("judge", 4)]


def test_nothing_grows_for_a_busy_learner_a_short_burst_a_slow_pool_with_no_queue_or_a_run_about_to_end():
    assert not play(lambda second, _: ({"policy": 9}, True), 600)
    assert not play(lambda second, _: ({"policy": 9 * (second % 100 < 5)}, False), 600)
    assert not play(lambda second, _: ({"policy": 0.9}, False), 600)
    assert not play(lambda second, _: ({"policy": 9}, False), 600, start_s=300, left_s=500)


def test_a_load_near_the_boundary_does_not_make_the_pool_flap():
    assert sizes(play(lambda second, _: ({"policy": 0.8 + 0.4 * (second // 45 % 2)}, False), 5000)) == [("policy", 2)]


def test_a_replica_that_was_slow_to_start_is_kept_for_longer():
    first_shrinks = []
    for start_s in (10, 400):
        changes = play(lambda *_: ({}, True), 2000, size=2, start_s=start_s)
        second, _, _ = changes[0]
        first_shrinks.append(second)
    assert first_shrinks == [120, 800]


def test_a_long_learning_phase_is_not_taken_for_the_end_of_the_load():
    def load(second, _):
        return ({"policy": 2, "judge": 2}, False) if second % 1000 < 300 else ({}, True)

    assert not play(load, 5000, size=2, step_s=1000)


def test_a_pool_that_outruns_a_busy_learner_shrinks_though_its_bursts_queue():
    def load(second, serving):
        return {name: 9 * (second % 20 < 20 / serving[name] / 1.1) for name in serving}, True

    assert [size for name, size in sizes(play(load, 2000, size=4, step_s=20)) if name == "policy"] == [3, 2]


def test_a_node_that_never_comes_is_asked_for_once_and_given_up_with_the_load():
    changes = play(lambda second, _: ({"policy": 9 * (second < 500)}, False), 1000, has_nodes=False)
    assert sizes(changes) == [("policy", 2), ("policy", 1)]


def test_a_pool_shrinks_when_the_learner_waits_for_something_else():
    changes = play(lambda second, _: ({"policy": 9 * (second % 100 < 12)}, False), 1000, size=4, step_s=100)
    assert [size for name, size in sizes(changes) if name == "policy"] == [3, 2]
