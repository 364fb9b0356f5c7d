import pytest

from raylrl.cluster.balancer import BusyTime
from raylrl.report.timeline import idle_metrics, trace_line
from raylrl.store.folder import RunFolder
from tests.support.runs import events_in


def test_calls_that_overlap_are_one_span_and_an_open_span_is_cut_where_it_is_taken(monkeypatch):
    now, activity = [1.0], BusyTime()
    monkeypatch.setattr("raylrl.cluster.balancer.time.time", lambda: now[0])
    with activity:
        now[0] = 2.0
        with activity:
            now[0] = 3.0
        now[0] = 4.0
    now[0] = 6.0
    with activity:
        now[0] = 7.0
        assert activity.take() == [(1, 4), (6, 7)]
        now[0] = 9.0
    assert activity.take() == [(7, 9)] and activity.take() == []


def test_idle_is_the_share_of_all_replicas_time_within_the_step():
    busy = {"policy": {0: [(5.0, 8.0), (9.0, 12.0), (15.0, 17.0), (16.0, 18.0)], 1: []}, "judge": {}}
    assert idle_metrics(busy, 10, 20) == {"time/idle/policy": pytest.approx(1 - 5 / 20)}


def test_a_resumed_run_adds_to_its_timeline_and_names_stay_text(tmp_path):
    for start in (1, 2):
        RunFolder(tmp_path, str(tmp_path)).add_events([trace_line('pool "a"', "a 0", "Busy", start, start + 0.5)])
    found = [(span["pid"], span["ts"], span["dur"]) for span in events_in(tmp_path / "timeline.json")]
    assert found == [('pool "a"', 1_000_000, 500_000), ('pool "a"', 2_000_000, 500_000)]
