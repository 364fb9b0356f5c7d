"""What a CPU can show of a broadcast. NCCL's own group is played by a recorder, as it needs a GPU."""

import os
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch

from raylrl.errors import ChannelBroken
from raylrl.sync import channel
from raylrl.sync.channel import Channel, Rendezvous

CPU = torch.device("cpu")
LOG = """
node:7:7 [0] NCCL INFO Using network Socket
node:7:9 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM
node:7:9 [0] NCCL INFO Channel 01/0 : 0[0] -> 2[0] [send] via NET/Socket/0
node:7:9 [0] NCCL INFO Channel 01/0 : 0[0] -> 3[0] [send] via NET/AWS Libfabric/0/GDRDMA
"""


def test_no_bucket_is_gathered_behind_a_broadcast_that_broke():
    rendezvous, gathered = Rendezvous("127.0.0.1", 10), []

    def buckets():
        for number in range(3):
            gathered.append(number)
            yield torch.zeros(4)

    with ThreadPoolExecutor(2) as threads:
        sender, receiver = threads.map(lambda rank: Channel(rendezvous.address, rank, 2, CPU, 1), range(2))
    receiver.close()
    with pytest.raises(ChannelBroken):
        sender.send(buckets())
    assert gathered == [0]


def test_nccl_is_not_entered_while_a_member_is_missing(monkeypatch):
    monkeypatch.setattr(channel, "connected_nccl_group", lambda *arguments: pytest.fail("it would wait without end"))
    rendezvous = Rendezvous("127.0.0.1", 10)
    with pytest.raises(RuntimeError, match="timeout"):
        Channel(rendezvous.address, 0, 2, torch.device("cuda"), 0.2)


def test_the_nccl_group_connects_at_once_and_its_failures_spare_the_process(monkeypatch):
    class Group:
        Options = SimpleNamespace

        def __init__(self, *arguments):
            self.environment = dict(os.environ)

        def eager_connect_single_device(self, device):
            self.connected_to = device

    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", Group, raising=False)
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")  # As Ray Train sets it.
    group = channel.connected_nccl_group(None, 0, 2, torch.device("cuda:3"), timedelta(seconds=1))
    assert group.connected_to.index == 3 and os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "1"
    assert [group.environment[f"TORCH_NCCL_{name}"] for name in ("ASYNC_ERROR_HANDLING", "BLOCKING_WAIT")] == ["0", "1"]


def test_the_links_are_read_from_nccls_log_unless_the_user_has_a_log_of_their_own(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"NCCL_DEBUG": "WARN"})
    channel.write_nccl_log_to(tmp_path)
    assert channel.read_nccl_log() == "" and os.environ == {"NCCL_DEBUG": "WARN"}
    os.environ.clear()
    channel.write_nccl_log_to(tmp_path)
    (tmp_path / f"nccl-{os.getpid()}.log").write_text(LOG)
    assert channel.links_in(channel.read_nccl_log()) == ["NET/AWS Libfabric", "NET/Socket", "P2P"]
