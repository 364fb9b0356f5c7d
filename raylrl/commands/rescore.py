"""`raylrl score replies=RUN`: a run's own samples under the present reward, and what that changes."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from raylrl.commands.sampled_rows import SampledRows
from raylrl.console import one_line, say
from raylrl.data.items import Item
from raylrl.errors import CannotPlayBack, UsageError
from raylrl.records import Reply, Row
from raylrl.rollout.playback import OF_THE_TOOL_LOOP
from raylrl.rollout.worker import RepliesByModel
from raylrl.store.saved_run import SavedRun
from raylrl.tasks.api import mean_metrics
from raylrl.tasks.job import Job

MOST_SHOWN, LEAST_CHANGE = 10, 1e-9
Score = Callable[[Item, RepliesByModel, str, bool], Awaitable[RepliesByModel]]


class Recorded(NamedTuple):
    """One episode of a run."""

    item: Item
    lines: list[Row]
    given: RepliesByModel
    is_eval: bool

    async def scored(self, score: Score) -> list[tuple[Row, Reply]]:
        """Each line, with its reply as it is scored now. Empty if the task no longer takes the same turns."""
        try:
            given = await score(self.item, self.given, self.lines[0]["episode_id"], self.is_eval)
        except CannotPlayBack:
            return []
        return paired(self.lines, given)


def paired(lines: Sequence[Row], given: RepliesByModel) -> list[tuple[Row, Reply]]:
    """Each of an episode's lines, with its reply."""
    replies = {name: iter(of_model) for name, of_model in given.items()}
    return [(line, next(replies[line["model"]])) for line in lines]


def recorded_episodes(job: Job, run: SavedRun, step: str | None) -> list[Recorded]:
    """Those of training, or else of an evaluation's folder."""
    kind = "" if run.sampled_steps() else "eval/"
    if not (steps := run.sampled_steps(kind)):
        raise UsageError(f"{run.path} holds no samples.")
    if step and step != "last" and not (step.isdecimal() and int(step) in steps):
        found = f"{'evaluation' if kind else 'training'} samples of steps {steps[0]} to {steps[-1]}"
        raise UsageError(f"{run.path} has {found}, and none of step {step}.")
    episodes = defaultdict(list)
    for it in steps[-1:] if step == "last" else [int(step)] if step else steps:
        for line in run.samples_at(it, kind):
            episodes[it, line["episode_id"]].append(line)
    rows = SampledRows(job, run, [lines[0] for lines in episodes.values()], is_eval=bool(kind))
    recorded, lost = [], []
    for lines in episodes.values():
        if item := rows.item_of(lines[0]):
            recorded.append(Recorded(item, lines, given_by(lines), bool(kind)))
        else:
            lost.append(lines[0]["row_id"])
    if lost and not recorded:
        raise UsageError(f"The run's rows, such as {lost[0]}, are not in data.train. Name the file that it had.")
    if lost:
        say(f"{len(lost)} episodes are left out, as their rows are no longer there, such as {lost[0]}.")
    return recorded


def given_by(lines: Sequence[Row]) -> RepliesByModel:
    """The replies in an episode's sample lines, unscored."""
    given = defaultdict(list)
    for line in lines:
        earlier = list[Reply]()
        for turn in [*line.get("earlier", []), line]:
            prompt = line["prompt"][: turn["prompt"]] if isinstance(turn["prompt"], int) else turn["prompt"]
            if "kept" in turn:  # Its prompt begins with that many messages of the turn before.
                prompt = earlier[-1].prompt[: turn["kept"]] + prompt
            own = {key: turn[key] for key in ("id", "parent", "versions")}
            finish_reason = turn.get("finish_reason", "stop")
            earlier.append(Reply(line["model"], turn["text"], finish_reason, prompt=prompt, earlier=[*earlier], **own))
        earlier[-1].ending = line.get("ending")
        earlier[-1].metrics = {name: it for name, it in line["parts"].items() if name in OF_THE_TOOL_LOOP}
        given[line["model"]].append(earlier[-1])
    return dict(given)


def changes(pairs: Sequence[tuple[Row, Reply]]) -> Iterator[str]:
    """Each pair is a sample line, and its reply as it is scored now."""
    moved = sorted((it for it in pairs if _distance(*it) > LEAST_CHANGE), key=lambda it: -_distance(*it))
    yield f"{len(moved)} of {len(pairs)} rewards changed."
    before = mean_metrics({k: v for k, v in line["parts"].items() if v is not None} for line, _ in pairs)
    now = mean_metrics(reply.metrics for _, reply in pairs)
    rewards = (
        [it for it in each if it is not None] for each in zip(*((a["reward"], b.reward) for a, b in pairs), strict=True)
    )
    old, new = (fmean(it) if it else None for it in rewards)
    means = {"reward": (old, new)} | {name: (before.get(name), now.get(name)) for name in before | now}
    for name, (old, new) in means.items():
        yield f"  {name:<{max(map(len, means))}}  {shown(old)} -> {shown(new)}"
    if moved:
        yield "The largest changes:"
    for line, reply in moved[:MOST_SHOWN]:
        place = f"step {line['step']}, row {line['row_id']}"
        yield f"  {shown(line['reward'])} -> {shown(reply.reward)}  {place}: {one_line(reply.text)}"


def _distance(line: Row, reply: Reply) -> float:
    if line["reward"] is None or reply.reward is None:
        return float("inf") if line["reward"] != reply.reward else 0
    return float(abs(line["reward"] - reply.reward))


def shown(value: float | None) -> str:
    return "none" if value is None else f"{value:.4g}"
