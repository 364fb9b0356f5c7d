"""Checks that the other nodes of the cluster can use a run's output, which is the folder or bucket for its files.

Otherwise a node could save a model on its own disk, where no other node finds it.

The driver, which commands the run, puts a small file called the probe in the output. A Ray task on each node then looks
for the probe, and tries to write beside it.
"""

import contextlib
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from raylrl.cluster.jobs import actor_credentials
from raylrl.cluster.waiting import gather_or_cancel, with_deadline
from raylrl.config.settings import Settings
from raylrl.errors import UsageError
from raylrl.filesystem import Store, is_url, parent_url


async def first_fault_on_nodes(node_ids: Sequence[str | None], probe: str, settings: Settings) -> str | None:
    """Returns why the first failing node cannot use the output, or None if all of these nodes can use it.

    `node_ids` are Ray's ids of nodes that are up. `probe` is the path or URL of the probe.
    """
    credentials = actor_credentials(settings)  # If the output is a bucket, these include the bucket's.
    checks = [_check_node(node_id, probe, credentials) for node_id in node_ids]
    # `role` and `setting` only go into messages, such as the error after a timeout.
    faults = await with_deadline(
        settings.timeouts.start_s, gather_or_cancel(checks), role="A node's check of output", setting="timeouts.start_s"
    )
    for fault in faults:
        if fault:
            return fault
    return None


async def _check_node(node_id: str | None, probe: str, credentials: dict[str, str]) -> str | None:
    """Runs `_fault_on_this_node` on one node, and returns its result."""
    import ray
    from ray.exceptions import TaskUnschedulableError

    task_on_node = ray.remote(num_cpus=0, label_selector={"ray.io/node-id": node_id})(_fault_on_this_node)
    with contextlib.suppress(TaskUnschedulableError):  # The node has gone, as an idle one may at any moment.
        return await task_on_node.remote(probe, credentials)
    return None


def _fault_on_this_node(probe: str, credentials: dict[str, str]) -> str | None:
    """Returns why this node cannot see the probe or write beside it, or None if it can do both.

    `credentials` are the environment variables that the run's actors get, such as those for a bucket.
    """
    import ray

    os.environ.update(credentials)
    node = f"the node at {ray.util.get_node_ip_address()}"
    try:
        if is_url(probe):
            Store(probe).read()
            Store(parent_url(probe)).check_writable()
        else:
            Path(probe).stat()
            tempfile.TemporaryFile(dir=Path(probe).parent).close()
    except UsageError as error:
        return f"{node} says: {error}"
    except FileNotFoundError:
        return f"{node} does not find a file that the driver wrote there."
    except OSError as error:
        return f"{node} cannot write there: {error.strerror}."
    return None
