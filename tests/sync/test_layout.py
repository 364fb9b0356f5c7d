import pytest
import torch

from raylrl.errors import SyncError
from raylrl.sync.layout import WeightLayout
from raylrl.sync.tensors import pack_bucket, unpack_buckets

SHAPES = {"a": (2, 3), "b": (2,), "huge": (10, 10), "c": (1,)}


def test_buckets_respect_their_size_and_carry_tensors_whole():
    layout = WeightLayout.from_shapes(SHAPES, torch.bfloat16, bucket_bytes=16)
    assert [[name for name, _ in bucket] for bucket in layout.shapes_by_bucket] == [["a", "b"], ["huge"], ["c"]]
    tensors = {name: torch.randn(shape) for name, shape in SHAPES.items()}
    flats = [pack_bucket([tensors[name] for name, _ in bucket], layout.dtype) for bucket in layout.shapes_by_bucket]
    received = dict(unpack_buckets(layout, [flat.view(torch.uint8) for flat in flats]))
    assert all(torch.equal(received[name], tensor.bfloat16()) for name, tensor in tensors.items())


@pytest.mark.parametrize(
    ("expected", "fault"),
    [(SHAPES | {"d": (1,)}, "lacks d"), ({"a": (2, 3)}, "unknown b, huge, c"), (SHAPES | {"a": (3, 2)}, "shape for a")],
)
def test_a_wrong_list_of_tensors_is_refused_by_name(expected, fault):
    with pytest.raises(SyncError, match=fault):
        WeightLayout.from_shapes(SHAPES, torch.float32, 100).check_matches(expected)
