"""Divides the sources' rows into those to train on and those to evaluate on, so that no row is among both.

A source is the valid rows of one `data.*` setting, and a job is a task with its settings. The rows to evaluate on are
either a held-out share of each source in `data.train`, or the evaluation sets that `data.eval` names. Rows are compared
by their identities. An identity is a digest of what a row asks, which is called its question here.

An item is a valid row together with its id. The rows of one conversation are held out together: each conversation has a
hash, called its rank, and those with the lowest ranks are held out. A *rule*, of the type `Split`, gives the `fraction`
to hold out, and says what the ranks are made from. Rows are of one conversation if they have the same `session_id`, or
else the same first user message, unless the task groups them in its own way.
"""

import base64
import hashlib
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from raylrl.config.data import DATA_EVAL_KEY, DATA_TRAIN_KEY, DataSettings, name_of_source
from raylrl.console import say
from raylrl.data.identity import BIG_ENDIAN_UINT64, IdentitySet
from raylrl.data.items import Item
from raylrl.data.sequences import Subset
from raylrl.data.split_rule import Split, split_by_rank
from raylrl.errors import UsageError
from raylrl.records import digest
from raylrl.rows.row_keys import MAX_ROWS_ALIKE, possible_identities
from raylrl.rows.sources import Source, ranks_of
from raylrl.rows.spelling import ranks_by_spelling
from raylrl.tasks.job import Job


@dataclass(frozen=True)
class Part:
    """Some of one source's rows."""

    source: Source
    source_identities: np.ndarray
    """The identity of every row of the source, whether or not it is in this part. Shape: [rows of the source]."""
    row_mask: np.ndarray
    """For each row of the source, whether it is in this part. Shape: [rows of the source]."""

    @staticmethod
    def whole(source: Source) -> "Part":
        """Returns the part that has all of the source's rows."""
        return Part(source, source.identities, row_mask=np.ones(len(source.items), bool))

    @property
    def identities(self) -> np.ndarray:
        """Returns the identities of the rows in this part."""
        return self.source_identities[self.row_mask]

    @property
    def items(self) -> Subset[Item]:
        """Returns the rows in this part."""
        return Subset(self.source.items, np.flatnonzero(self.row_mask))

    def __len__(self) -> int:
        return int(self.row_mask.sum())

    def without(self, is_removed: np.ndarray) -> "Part":
        """Returns this part less some rows. `is_removed` has a flag for each row of the source."""
        return replace(self, row_mask=self.row_mask & ~is_removed)

    def without_identities(self, removed: IdentitySet) -> "Part":
        """Returns this part less the rows that have one of these identities."""
        return self.without(removed.has(self.source_identities))


def identities_in(parts: Iterable[Part]) -> IdentitySet:
    """Returns the identities of all the rows in these parts."""
    return IdentitySet(part.identities for part in parts)


@dataclass(frozen=True)
class Division:
    """Which rows of each source are trained on, and which are evaluated on. A row may be neither."""

    trained: list[Part]
    evaluated: list[Part]
    left_out_counts: dict[str, int] = field(default_factory=dict)
    """By a source's key, how many of its rows are not trained on because they ask what an evaluated row asks."""
    are_questions_apart: bool = False
    """Whether the trained rows that ask a held-out question were removed, by `without_held_out_questions`."""

    @staticmethod
    def of_whole_sources(train: Sequence[Source], eval_sets: Sequence[Source]) -> "Division":
        """Returns the division that trains on every row of `train`, and evaluates on every row of `eval_sets`."""
        return Division([Part.whole(source) for source in train], [Part.whole(source) for source in eval_sets])

    @property
    def trained_identities(self) -> np.ndarray:
        """Returns the identities that count as trained on.

        `without_held_out_questions` leaves a very common question, such as a greeting, on both sides, because the rows
        that ask it differ only in their conversations. Such a question does not count as trained on.
        """
        identities = np.concatenate([part.identities for part in self.trained])
        if not self.are_questions_apart:
            return identities
        is_evaluated_too = identities_in(self.evaluated).has(identities)
        return identities[~is_evaluated_too]

    @property
    def layout_digest(self) -> str:
        """Returns a digest of which valid rows are trained on. A resume compares it with the stored one."""
        flags = []
        for part in self.trained:
            flags.extend(part.row_mask.tolist())
        return digest(flags)

    def without_evaluating(self, removed: IdentitySet) -> "Division":
        """Returns this division without the evaluated rows that have one of these identities."""
        return replace(self, evaluated=[part.without_identities(removed) for part in self.evaluated])

    def to_record(self) -> dict[str, str]:
        """Returns the division in a form that a checkpoint can store.

        The entries "trained KEY" and "evaluated KEY" have a bit for each row of the source KEY, in base64. The entry
        "KEY" has a digest of the rows that those bits are for.
        """
        record = {}
        for side, parts in self._parts_by_side().items():
            for part in parts:
                bits = np.packbits(part.row_mask).tobytes()
                record[f"{side} {part.source.setting_key}"] = base64.b64encode(bits).decode()
                record[part.source.setting_key] = _digest_of_rows(part.source)
        return record

    @staticmethod
    def from_record(record: Mapping[str, str], sources: Sequence[Source]) -> "Division | None":
        """Returns the division for which `to_record` gave `record`, or None if a source has other valid rows today."""
        division = Division(trained=[], evaluated=[])
        for source in sources:
            if source.setting_key in record and record[source.setting_key] != _digest_of_rows(source):
                return None
            for side, parts in division._parts_by_side().items():
                encoded_bits = record.get(f"{side} {source.setting_key}")
                if encoded_bits:
                    packed_bits = np.frombuffer(base64.b64decode(encoded_bits), np.uint8)
                    row_mask = np.unpackbits(packed_bits, count=len(source.items)).astype(bool)
                    parts.append(Part(source, source.identities, row_mask))
        return division

    def _parts_by_side(self) -> dict[str, list[Part]]:
        return {"trained": self.trained, "evaluated": self.evaluated}


def _digest_of_rows(source: Source) -> str:
    return hashlib.blake2b(source.identities.astype(BIG_ENDIAN_UINT64).tobytes(), digest_size=16).hexdigest()


def divide(job: Job, train: Sequence[Source], eval_sets: Sequence[Source], rule: Split) -> Division:
    """Returns the division that `rule` gives, in which no trained row asks what an evaluated row asks.

    `train` has the sources of `data.train`, and `eval_sets` those of `data.eval`.
    """
    if rule["fraction"]:
        return without_held_out_questions(divide_by_rank(job, train, rule))
    # If many rows of a source ask the same question, their identities are made from their columns instead. The same
    # row may then have another identity in another source. So each evaluated row is compared under every identity that
    # it could have.
    may_differ_by_source = any(source.has_column_identities for source in (*train, *eval_sets))

    def identities_to_compare(part: Part) -> np.ndarray:
        if may_differ_by_source and part.source.setting_key.startswith(DATA_EVAL_KEY):
            rows = (item.row for item in part.source.items)
            return possible_identities(job.for_source(part.source.setting_key), rows)
        return part.source_identities

    return without_eval_set_overlap(Division.of_whole_sources(train, eval_sets), identities_to_compare)


def divide_by_rank(job: Job, sources: Sequence[Source], rule: Split) -> Division:
    """Returns a division that holds out a share of each source's conversations. A question may be on both sides."""
    trained = []
    evaluated = []
    for source in sources:
        _trained_items, held_out_items = split_by_rank(source.items, _ranks_under(rule, job, source), rule)
        is_held_out = np.zeros(len(source.items), bool)
        is_held_out[held_out_items.indices] = True
        whole = Part.whole(source)
        trained.append(whole.without(is_held_out))
        evaluated.append(whole.without(~is_held_out))
    return Division(trained, evaluated)


def _ranks_under(rule: Split, job: Job, source: Source) -> Sequence[int]:
    """Returns the rank of each row's conversation. The rows with the lowest ranks are held out."""
    if rule.get("by") == "identity":
        return ranks_of(job, source)
    return ranks_by_spelling(job, source, rule["seed"])  # Release 0.1.0 hashed the rows' exact text.


def without_held_out_questions(division: Division) -> Division:
    """Returns the division without the trained rows that ask a held-out question, in any conversation or source.

    `division` has one trained part and one held-out part of each source, as `divide_by_rank` gives.
    Two exceptions keep a source from losing most of its rows, if those differ by conversation and not by question:

    - If every trained row of a source asks a question that this same source holds out, the source loses no rows.
    - If a source holds out a question that it repeats very often, such as a greeting, the rows that ask it stay.
    """
    all_held_out = identities_in(division.evaluated)
    remaining = []
    for trained_part, held_out_part in zip(division.trained, division.evaluated, strict=True):
        identities = trained_part.source_identities
        is_held_out_by_own_source = identities_in([held_out_part]).has(identities)
        if is_held_out_by_own_source[trained_part.row_mask].all():
            remaining.append(trained_part)
            continue
        _, question_of_row, row_count_of_question = np.unique(identities, return_inverse=True, return_counts=True)
        is_repeated_often = row_count_of_question[question_of_row] > MAX_ROWS_ALIKE
        is_exempt = is_held_out_by_own_source & is_repeated_often
        asks_held_out_question = all_held_out.has(identities)
        remaining.append(trained_part.without(asks_held_out_question & ~is_exempt))
    return replace(_with_fewer_trained(division, remaining), are_questions_apart=True)


def without_eval_set_overlap(division: Division, identities_of: Callable[[Part], np.ndarray]) -> Division:
    """Returns the division without the trained rows that an evaluation set has too.

    If an evaluation set and a trained source name the same file or data set, that set removes no rows from that source,
    because the user evidently wants to evaluate on trained rows. `identities_of` returns, for every row of a part's
    source, the number by which rows are compared. For an evaluated part, it may return several numbers for each row.
    """
    identities_by_name = defaultdict(list)
    for part in division.evaluated:
        identities_by_name[part.source.path].append(identities_of(part))
    sets_by_name = {name: IdentitySet([np.concatenate(arrays)]) for name, arrays in identities_by_name.items()}
    all_sets = IdentitySet(eval_set.values for eval_set in sets_by_name.values())
    remaining = []
    for part in division.trained:
        identities = identities_of(part)
        set_of_same_name = sets_by_name.get(part.source.path, IdentitySet())
        # `counts` gives, for each row, the number of evaluation sets that have it. The set of the same name is not
        # enough to remove a row.
        is_in_another_set = all_sets.counts(identities) > set_of_same_name.counts(identities)
        remaining.append(part.without(is_in_another_set))
    return _with_fewer_trained(division, remaining)


def _with_fewer_trained(division: Division, remaining: list[Part]) -> Division:
    """Returns the division with `remaining` as its trained parts, and with a count of the rows that each has lost."""
    left_out = {}
    for part_before, part_after in zip(division.trained, remaining, strict=True):
        left_out[part_after.source.setting_key] = len(part_before) - len(part_after)
    return Division(remaining, division.evaluated, left_out)


def report_left_out(job: Job, division: Division) -> None:
    """Says how many rows of each source are left out of training. Raises if a source has no row left to train on."""
    eval_setting = job.settings.data.eval
    if eval_setting:
        eval_name = eval_setting if isinstance(eval_setting, str) else DATA_EVAL_KEY
        where = f"in {eval_name} too"
        advice = (
            "Unset data.eval to hold a part out, or give it the very name of data.train to evaluate on trained rows."
        )
    else:
        where = "among the held-out rows too"
        advice = "Remove that source, or name the rows to evaluate on in data.eval."
    for part in division.trained:
        if len(part) == 0:
            raise UsageError(f"Every row of {part.source.path} is {where}, so none is left to train on. {advice}")
        left_out_count = division.left_out_counts.get(part.source.setting_key)
        if left_out_count:
            say(f"{left_out_count} rows of {part.source.path} are {where}, and are not trained on.")


def rows_to_evaluate(job: Job, parts: Sequence[Part], seed: int | None = None) -> list[Item]:
    """Returns the rows of these parts, but no more from each than its `max_rows` allows.

    The rows with the lowest identities are taken, so that every run takes the same ones. If the run's `Split` has a
    `sample_seed`, that is given as `seed`, and the rows are drawn at random.
    """
    chosen_items = []
    for part in parts:
        items = part.items
        count = _count_to_evaluate(job, part.source.setting_key, available=len(items))
        if seed is None:
            indices = np.argsort(part.identities, kind="stable")[:count].tolist()
        else:
            indices = random.Random(seed).sample(range(len(items)), count)
        for index in sorted(indices):
            chosen_items.append(items[index])
    return chosen_items


def _count_to_evaluate(job: Job, source_key: str, available: int) -> int:
    """Returns how many of a source's held-out rows are evaluated, and tells the user if that is not all of them."""
    source_settings = job.settings.data.sources(DATA_TRAIN_KEY, DATA_EVAL_KEY).get(source_key)
    if source_settings and source_settings.max_rows:
        setting = f"{source_key}.max_rows"
        limit: int | None = source_settings.max_rows
    else:
        setting = "eval.max_rows"
        limit = job.settings.eval.max_rows
    if not limit or limit >= available:
        return available
    source_name = name_of_source(source_key)
    of_source = f" of {source_name}" if source_name else ""
    say(f"Evaluation takes {limit} of {available} held-out rows{of_source} ({setting}).")
    return limit


@dataclass(frozen=True)
class RunDivision:
    """A run's division, together with what its checkpoints record of it."""

    division: Division
    rule: Split
    trained_before: IdentitySet
    """The rows that the run's weights have been trained on so far, by this run or by earlier runs."""

    @staticmethod
    def resumed(division: Division, rule: Split, trained_before: IdentitySet) -> "RunDivision":
        """Returns the division of a run that resumes. As at its start, rows that were trained on are not evaluated."""
        if division.are_questions_apart:  # Only held-out rows are removed. The sets of `data.eval` stay whole.
            division = division.without_evaluating(trained_before)
        return RunDivision(division, rule, trained_before)

    def split_to_store(self) -> Split:
        """Returns the rule, with `trained` set to all the rows that the run's weights will have been trained on."""
        record = self.rule.copy()
        record["trained"] = IdentitySet([self.trained_before.values, self.division.trained_identities]).to_base64()
        return record


def fraction_to_hold_out(job: Job, eval_sets: Sequence[Source]) -> float:
    """Returns the share of `data.train` that a new run holds out, which is 0 if it has evaluation sets.

    A run that does not evaluate holds rows out only if its user gave the share, as for a later `raylrl eval`.
    """
    if eval_sets:
        return 0.0
    fraction = job.settings.data.eval_fraction
    if job.settings.eval.every:
        return fraction
    asked_data = job.user_settings.get("data", {})
    if "eval_fraction" not in asked_data:
        return 0.0
    # The user may pass an earlier run's config.yaml, which lists every setting and must give the same run again. So the
    # default fraction in such a file does not count as a request to hold rows out.
    lists_every_setting = asked_data.keys() >= DataSettings.model_fields.keys()
    if lists_every_setting and fraction == DataSettings().eval_fraction:
        return 0.0
    return fraction


def train_and_eval_sources(sources: Sequence[Source]) -> tuple[list[Source], list[Source]]:
    """Returns the sources of `data.train`, and the sources of `data.eval`."""
    train = [source for source in sources if source.setting_key.startswith(DATA_TRAIN_KEY)]
    eval_sets = [source for source in sources if source.setting_key.startswith(DATA_EVAL_KEY)]
    return train, eval_sets
