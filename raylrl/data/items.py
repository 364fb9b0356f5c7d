"""Valid rows, kept in a memory-mapped temporary file, so that the driver holds a few bytes for each."""

import mmap
import pickle
import tempfile
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import cloudpickle

from raylrl.errors import UsageError
from raylrl.records import Row

T = TypeVar("T")


@dataclass(frozen=True)
class Item:
    """A valid row, and its name in logs and errors."""

    id: str
    row: Row


class Mapped(Sequence[T], Generic[T]):
    """Each look-up gives a new copy. The file has no name, and so ends with the process."""

    def __init__(self, values: Iterable[T]) -> None:
        self._bounds = array("Q", [0])
        try:
            with tempfile.TemporaryFile() as file:
                for value in values:
                    self._bounds.append(self._bounds[-1] + file.write(cloudpickle.dumps(value)))
                file.flush()
                self._content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if self else b""
        except OSError as error:
            raise UsageError(
                f"Cannot keep the rows in a temporary file: {error}. Check that TMPDIR has room."
            ) from None

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: Any) -> Any:
        if isinstance(place := range(len(self))[index], range):
            return Part(self, place)
        return pickle.loads(self._content[self._bounds[place] : self._bounds[place + 1]])


class Part(Sequence[T], Generic[T]):
    """The values of another sequence at some places."""

    def __init__(self, whole: Sequence[T], places: Iterable[int]) -> None:
        self._whole, self.places = whole, array("Q", places)

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: Any) -> Any:
        return Part(self._whole, self.places[index]) if isinstance(index, slice) else self._whole[self.places[index]]
