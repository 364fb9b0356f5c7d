"""The autoscaler's node provider under cluster/local.py."""

from ray._private import ray_constants
from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider

from raylrl.cluster.jobs import UPLOADED


class LocalNodes(FakeMultiNodeProvider):
    """Each node unpacks a job's files into a folder of its own, as on a real cluster.

    In Ray's shared one, a new node removes the working directory of every process that is running.
    """

    def _next_hex_node_id(self) -> str:
        node_id = str(super()._next_hex_node_id())
        # Ray reads it next, for this node, and the provider has no setting for it.
        ray_constants.DEFAULT_RUNTIME_ENV_DIR_NAME = f"{UPLOADED}/{node_id[-5:]}"
        return node_id
