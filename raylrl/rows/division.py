"""Divides the sources' rows into those to train on and those to evaluate on, so that no row is among both."""

import base64
import hashlib
import random
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from raylrl.config.data import EVAL, TRAIN, name_of_source
from raylrl.console import say
from raylrl.data.identity import IdentitySet
from raylrl.data.items import Item, Split, Subset, hold_out
from raylrl.errors import UsageError
from raylrl.records import digest
from raylrl.rows.earlier_split import earlier_ranks
from raylrl.rows.row_keys import MOST_ALIKE
from raylrl.rows.sources import Source, ranks_of
from raylrl.tasks.job import Job


@dataclass(frozen=True)
class Part:
    """Some of one source's rows."""

    source: Source
    identities: np.ndarray
    """Of all the source's rows."""
    is_in: np.ndarray
    """For each of those, whether it is in this part."""

    @staticmethod
    def whole(source: Source) -> "Part":
        return Part(source, source.identities, np.ones(len(source.items), bool))

    @property
    def own_identities(self) -> np.ndarray:
        return self.identities[self.is_in]

    @property
    def items(self) -> Subset[Item]:
        return Subset(self.source.items, np.flatnonzero(self.is_in))

    def __len__(self) -> int:
        return int(self.is_in.sum())

    def without(self, is_removed: np.ndarray) -> "Part":
        return replace(self, is_in=self.is_in & ~is_removed)


@dataclass(frozen=True)
class Division:
    trained: list[Part]
    evaluated: list[Part]
    left_out: dict[str, int] = field(default_factory=dict)
    """By a source's key, how many of its rows are not trained on, as they ask what an evaluated row asks."""
    are_questions_apart: bool = False
    """Whether it has been through `without_held_out_questions`."""

    @property
    def trained_identities(self) -> np.ndarray:
        """Where only their conversations tell the rows apart, the held-out ones do not count as trained."""
        trained = np.concatenate([part.own_identities for part in self.trained])
        if self.are_questions_apart:
            return trained[~IdentitySet(part.own_identities for part in self.evaluated).has(trained)]
        return trained

    @property
    def layout(self) -> str:
        """A digest of which valid rows are trained on."""
        return digest([is_in for part in self.trained for is_in in part.is_in.tolist()])

    def recorded(self) -> dict[str, str]:
        """With a bit for each row, and a digest of the rows that those bits are for."""
        record = {}
        for side, parts in (("trained", self.trained), ("evaluated", self.evaluated)):
            for part in parts:
                record[f"{side} {part.source.key}"] = base64.b64encode(np.packbits(part.is_in).tobytes()).decode()
                record[part.source.key] = _rows_digest(part.source)
        return record

    @staticmethod
    def from_record(record: Mapping[str, str], sources: Sequence[Source]) -> "Division | None":
        """None if a source has other valid rows than when the record was made."""
        division = Division([], [])
        for source in sources:
            if source.key in record and record[source.key] != _rows_digest(source):
                return None
            for side, parts in (("trained", division.trained), ("evaluated", division.evaluated)):
                if encoded := record.get(f"{side} {source.key}"):
                    bits = np.unpackbits(np.frombuffer(base64.b64decode(encoded), np.uint8), count=len(source.items))
                    parts.append(Part(source, source.identities, bits.astype(bool)))
        return division


def _rows_digest(source: Source) -> str:
    return hashlib.blake2b(source.identities.astype(">u8").tobytes(), digest_size=16).hexdigest()


def held_out(job: Job, sources: Sequence[Source], rule: Split) -> Division:
    """A part of each source, by its conversations alone."""
    trained, evaluated = [], []
    for source in sources:
        ranks = ranks_of(job, source) if rule.get("by") == "identity" else earlier_ranks(job, source, rule["seed"])
        _, held = hold_out(source.items, ranks, rule)
        is_held = np.zeros(len(source.items), bool)
        is_held[held.places] = True
        whole = Part.whole(source)
        trained.append(whole.without(is_held))
        evaluated.append(whole.without(~is_held))
    return Division(trained, evaluated)


def without_held_out_questions(division: Division) -> Division:
    """A held-out question may come again in another conversation, or in another source."""
    evaluated = IdentitySet(part.own_identities for part in division.evaluated)
    remaining = []
    for part, own_held in zip(division.trained, division.evaluated, strict=True):
        # If a question comes in many conversations, as a greeting does, then those are what tells its rows apart.
        is_held_here = IdentitySet([own_held.own_identities]).has(part.identities)
        _, group_of, sizes = np.unique(part.identities, return_inverse=True, return_counts=True)
        is_common = is_held_here & (sizes[group_of] > MOST_ALIKE)
        has_other_questions = not is_held_here[part.is_in].all()
        remaining.append(part.without(evaluated.has(part.identities) & ~is_common) if has_other_questions else part)
    return replace(_reduced(division, remaining), are_questions_apart=True)


def without_evaluated(division: Division, identities: Callable[[Part], np.ndarray]) -> Division:
    """Without the rows that a set of data.eval has too, unless that set has their source's very name."""
    by_name = defaultdict(list)
    for part in division.evaluated:
        by_name[part.source.name].append(identities(part))
    of_name = {name: IdentitySet([np.concatenate(each)]) for name, each in by_name.items()}
    evaluated = IdentitySet(named.values for named in of_name.values())
    remaining = []
    for part in division.trained:
        asked = identities(part)
        namesake = of_name.get(part.source.name) or IdentitySet()
        remaining.append(part.without(evaluated.counts(asked) > namesake.counts(asked)))
    return _reduced(division, remaining)


def _reduced(division: Division, remaining: list[Part]) -> Division:
    left_out = {}
    for before, after in zip(division.trained, remaining, strict=True):
        left_out[after.source.key] = len(before) - len(after)
    return Division(remaining, division.evaluated, left_out)


def report_left_out(job: Job, division: Division) -> None:
    """Raises if a source has no row left."""
    if named := job.settings.data.eval:
        where = f"in {named if isinstance(named, str) else EVAL} too"
        advice = (
            "Unset data.eval to hold a part out, or give it the very name of data.train to evaluate on trained rows."
        )
    else:
        where = "among the held-out rows too"
        advice = "Remove that source, or name the rows to evaluate on in data.eval."
    for part in division.trained:
        if not part:
            raise UsageError(f"Every row of {part.source.name} is {where}, so none is left to train on. {advice}")
        if count := division.left_out.get(part.source.key):
            say(f"{count} rows of {part.source.name} are {where}, and are not trained on.")


def rows_to_evaluate(job: Job, parts: Sequence[Part], seed: int | None = None) -> list[Item]:
    """Within each set's limit, the rows with the lowest identities, so that every run takes the same ones.

    A run that began before rows had an identity drew them by its `seed`.
    """
    sources, found = job.settings.data.sources(TRAIN, EVAL), list[Item]()
    for part in parts:
        key, items = part.source.key, part.items
        own_limit = sources[key].max_rows if key in sources else None
        limit = min(own_limit or job.settings.eval.max_rows or len(items), len(items))
        if limit < len(items):
            of_set = f" of {name}" if (name := name_of_source(key)) else ""
            setting = f"{key if own_limit else 'eval'}.max_rows"
            say(f"Evaluation takes {limit} of {len(items)} held-out rows{of_set} ({setting}).")
        if seed is None:
            places = np.argsort(part.own_identities, kind="stable")[:limit].tolist()
        else:
            places = random.Random(seed).sample(range(len(items)), limit)
        found += [items[place] for place in sorted(places)]
    return found
