from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from raylrl.errors import ChannelBroken
from raylrl.sync.layout import WeightLayout
from raylrl.sync.shared_buffer import BufferReceiver, send_through_buffer

CPU = torch.device("cpu")
LAYOUT = WeightLayout("float32", [[("first", (2, 3))], [("second", (4,))]])
BUCKETS = [torch.arange(6.0), torch.arange(10.0, 14.0)]


def test_two_engines_on_one_card_each_get_every_tensor():
    receivers = [BufferReceiver(CPU), BufferReceiver(CPU)]
    with ThreadPoolExecutor(2) as threads:
        receipts = [threads.submit(dict, receiver.receive(LAYOUT)) for receiver in receivers]
        send_through_buffer([receiver.socket_path for receiver in receivers], LAYOUT, BUCKETS, CPU)
    for receipt in receipts:
        tensors = {name: tensor.tolist() for name, tensor in receipt.result().items()}
        assert tensors == {"first": [[0, 1, 2], [3, 4, 5]], "second": [10, 11, 12, 13]}


def test_an_engine_that_has_gone_breaks_the_channel():
    receiver = BufferReceiver(CPU)
    receiver.close()
    with pytest.raises(ChannelBroken, match="stopped taking weights"):
        send_through_buffer([receiver.socket_path], LAYOUT, BUCKETS, CPU)
