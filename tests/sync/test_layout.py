import pytest
import torch

from raylrl.errors import SyncError
from raylrl.sync.layout import WeightLayout
from raylrl.sync.tensors import flatten, unflatten

SHAPES = {"a": (2, 3), "b": (2,), "huge": (10, 10), "c": (1,)}


def test_buckets_respect_their_size_and_carry_tensors_whole():
    layout = WeightLayout.of(SHAPES, torch.bfloat16, bucket_bytes=16)
    assert [[name for name, _ in bucket] for bucket in layout.buckets] == [["a", "b"], ["huge"], ["c"]]
    tensors = {name: torch.randn(shape) for name, shape in SHAPES.items()}
    flats = [flatten([tensors[name] for name, _ in bucket], layout.dtype) for bucket in layout.buckets]
    received = dict(unflatten(layout, [flat.view(torch.uint8) for flat in flats]))
    assert all(torch.equal(received[name], tensor.bfloat16()) for name, tensor in tensors.items())


@pytest.mark.parametrize(
    ("expected", "fault"),
    [(SHAPES | {"d": (1,)}, "lacks d"), ({"a": (2, 3)}, "unknown b, huge, c"), (SHAPES | {"a": (3, 2)}, "shape for a")],
)
def test_a_wrong_list_of_tensors_is_refused_by_name(expected, fault):
    with pytest.raises(SyncError, match=fault):
        WeightLayout.of(SHAPES, torch.float32, 100).check_covers(expected)
