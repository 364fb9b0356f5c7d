import sys

from raylrl.records import Episode, Reply
from raylrl.report.progress import Progress
from raylrl.report.report import Report
from tests.support.checkpoints import run_of
from tests.support.local import job_of
from tests.support.messages import lines_naming


def show_two_steps():
    with Progress() as progress:
        progress.show_step(1, 10, 0.5, step_s=10)
        progress.show_step(2, 10, 1.25, step_s=20)
        progress.show_phase("Learning [b]", is_routine=True)
        progress._display.refresh()


def test_a_log_gets_a_plain_line_for_each_step(capsys):
    show_two_steps()
    assert capsys.readouterr().err.splitlines()[-1].endswith("] step 2/10  reward 1.250  0:02:00 left")


def test_a_terminal_shows_step_reward_time_left_and_phase(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setenv("TTY_INTERACTIVE", "1")
    show_two_steps()
    out, err = capsys.readouterr()
    assert not out and "step 2/10  reward 1.250  0:02:00 left" in err and "Learning [b]" in err


def test_a_run_whose_replies_are_mostly_cut_off_says_so_once(cluster, tmp_path, capsys):
    report, told = Report(run_of(job_of(f"output={tmp_path}")), Progress()), []
    for step, endings in enumerate([("stop", "length"), ("length", "length"), ("length", "length")], 1):
        replies = [Reply("policy", "a", ending, reward=0.0, versions=[0]) for ending in endings]
        report.log_step(step, {}, [Episode("1", "row", {}, replies)])
        told.append(bool(lines_naming(capsys.readouterr().err, "100%", "cut off", "models.policy.sampling.max_tokens")))
    assert told == [False, True, False]
