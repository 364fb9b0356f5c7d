from benchmarks.components.judge_tokens import PrefixCache, count_step
from tests.support.local import job_of, said


def test_a_cache_holds_whole_blocks_after_an_equal_start_and_never_the_last_token():
    cache, prompts = PrefixCache(2), ["abcde", "abcxy", "xxcde", "abcd", "abcdz"]
    assert [cache.computed(it) for it in prompts] == [5, 3, 5, 2, 1]


async def test_a_rows_dialogue_is_computed_on_one_replica_and_rows_are_spread_over_all(llama):
    job = job_of(
        f"models.judge.path={llama}", "models.judge.max_model_len=4096", "models.judge.sampling.max_tokens=500"
    )
    rows = [{"cid": it, "messages": said(it * 500), "info_truth": it} for it in "xy"]
    groups = [["Where?", "When?", "When? "]] * 2
    one, two = [await count_step(job, rows, groups, replicas) for replicas in (1, 2)]
    alone = await count_step(job, rows[:1], groups[:1], 1)
    assert alone["prompt"] < alone["sent"] / 2 + 50 and alone["calls"] == 2
    assert (two["total"], two["busiest"]) == (2 * alone["total"], alone["total"]) and one["rewards"] == two["rewards"]
