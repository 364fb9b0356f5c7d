"""Sequences that hold millions of rows in little memory: a list in a memory-mapped file, and a view of a sequence."""

import itertools
import mmap
import pickle
import tempfile
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import cloudpickle
import numpy as np

from raylrl.errors import UsageError

T = TypeVar("T")
CHUNK_BYTES = 2**20
UINT64 = "Q"
"""The type code of an `array` of unsigned 64-bit integers."""


def memory_mapped(chunks: Iterable[bytes]) -> mmap.mmap | bytes:
    """Writes the chunks to a temporary file, and returns its content, which the kernel pages in as it is read."""
    try:
        with tempfile.TemporaryFile(buffering=CHUNK_BYTES) as file:
            file.writelines(chunks)
            file.flush()
            if file.tell() == 0:  # An empty file cannot be mapped.
                return b""
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise UsageError(f"Cannot keep the rows in a temporary file: {error}. Check that TMPDIR has room.") from None


def pickled(value: object) -> bytes:
    """Returns the value's pickle. cloudpickle accepts more kinds of value but is slower, so it is only the fallback."""
    try:
        return pickle.dumps(value)
    except (pickle.PicklingError, AttributeError, TypeError):
        return bytes(cloudpickle.dumps(value))


class MappedList(Sequence[T], Generic[T]):
    """A read-only list whose values lie pickled in a memory-mapped temporary file.

    The process itself holds only 8 bytes for each value. Every read unpickles a new copy of the value.
    """

    def __init__(self, values: Iterable[T], to_pickle: Callable[[T], bytes] = pickled) -> None:
        """`to_pickle` returns the pickle of one value."""
        self._offsets = array(UINT64, [0])
        """The pickle of value number N lies between offsets N and N + 1."""
        pickles = map(to_pickle, values)
        self._content = memory_mapped(self._recording_offsets(pickles))

    def _recording_offsets(self, pickles: Iterable[bytes]) -> Iterator[bytes]:
        """Yields the pickles as they are, and records where each one ends."""
        end = 0
        for content in pickles:
            end += len(content)
            self._offsets.append(end)
            yield content

    def __getstate__(self) -> dict[str, Any]:
        """Returns the state to pickle. An mmap cannot be pickled, so the content is wrapped in a `PickleBuffer`.

        Pickle's protocol 5 can hand such a buffer to the caller ("out of band") without copying it in memory.
        """
        return vars(self) | {"_content": pickle.PickleBuffer(self._content)}

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        selected = range(len(self))[index]  # Indexing a range checks the bounds, and resolves a negative index.
        if isinstance(selected, range):
            return Subset(self, selected)
        start = self._offsets[selected]
        end = self._offsets[selected + 1]
        return pickle.loads(self._content[start:end])

    def __iter__(self) -> Iterator[T]:
        for start, end in itertools.pairwise(self._offsets):
            yield pickle.loads(self._content[start:end])


class Subset(Sequence[T], Generic[T]):
    """A view of the values that another sequence has at some indices."""

    def __init__(self, whole: Sequence[T], indices: Iterable[int]) -> None:
        self._whole = whole
        if isinstance(indices, np.ndarray):  # Copying its bytes is far faster than iterating over it.
            self.indices = array(UINT64, indices.astype(np.uint64).tobytes())
        else:
            self.indices = array(UINT64, indices)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Subset(self._whole, self.indices[index])
        return self._whole[self.indices[index]]

    def __iter__(self) -> Iterator[T]:
        return map(self._whole.__getitem__, self.indices)
