"""The node provider with which Ray's autoscaler starts the pretend nodes of cluster/local.py, all on one machine."""

from ray._private import ray_constants
from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider

from raylrl.cluster.jobs import RAY_UPLOADS_FOLDER

ID_CHARACTERS_IN_FOLDER_NAME = 5


class LocalNodes(FakeMultiNodeProvider):
    """Ray's provider of pretend nodes, changed so that each node unpacks a job's files into a folder of its own.

    The nodes of a real cluster have separate folders too. If the pretend nodes shared one folder, each new node would
    remove the working directory of every process that is running.
    """

    def _next_hex_node_id(self) -> str:
        """Returns the id of the next node. Ray's provider calls this private method just before it starts a node."""
        node_id = str(super()._next_hex_node_id())
        # The provider has no setting for the folder. Ray reads this constant next, as it starts the node with this id.
        # The constant is a path relative to Ray's temporary folder.
        ray_constants.DEFAULT_RUNTIME_ENV_DIR_NAME = f"{RAY_UPLOADS_FOLDER}/{node_id[-ID_CHARACTERS_IN_FOLDER_NAME:]}"
        return node_id
