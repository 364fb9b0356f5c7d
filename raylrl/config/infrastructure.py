"""The sections of settings for what a run runs on: the cluster, rollout workers, the sandbox and weight transfers.

An *engine* is a process that samples from a model, and a *learner* is the group of processes that trains one. An
*episode* is all that the task does for one row.
"""

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from raylrl.config.section import Placed, Pooled, Section


class ClusterSettings(Section):
    gpus: PositiveInt | None = None
    """How many GPUs to plan the run for. If unset, the plan uses those that are up, or as many as the profile needs if
    an autoscaler must start them."""
    gpu_memory_gb: PositiveFloat | None = None
    """The memory of each GPU, in GB. If unset, the GPUs are asked."""
    gpus_per_node: PositiveInt | None = None
    """How many GPUs each node has, for nodes that you only describe or that are yet to start. If unset, it is the
    number on the nodes that are up, or else 8."""
    host_memory_gb: PositiveFloat | None = None
    """The RAM of each GPU node, in GB, which limits how much can be offloaded. If unset, the nodes are asked."""
    wait_for_nodes: bool = False
    """Whether to wait for more nodes to join when the cluster is too small. Otherwise the run is refused."""
    grow_after_s: PositiveFloat = 30
    """For how many seconds, at least, a pool with replicas=[min,max] is watched before it gets more replicas."""
    shrink_after_s: PositiveFloat = 120
    """For how many seconds, at least, a pool with replicas=[min,max] is watched before it gives up replicas."""

    @property
    def describes_gpus(self) -> bool:
        """Whether these settings say enough about the GPUs to plan a run without looking at any."""
        return bool(self.gpus and self.gpu_memory_gb)


class RolloutSettings(Placed):
    workers: PositiveInt = 1
    """How many Ray actors run the task's code."""
    concurrency: PositiveInt = 256
    """The most rows whose rollouts are in progress at once, over all rollout workers."""
    processes: PositiveInt | None = None
    """How many processes each rollout worker has for reward functions and ctx.call. If unset, it has one for each CPU
    core, up to 8."""


class SandboxSettings(Pooled):
    concurrency: PositiveInt = 2
    """How many programs each replica of the sandbox runs at once."""
    timeout_s: PositiveFloat = 30
    """How many seconds of wall-clock time a program in the sandbox may take."""
    memory_mb: PositiveInt = 1024
    """How much memory a program in the sandbox may use, in MB."""
    output_kb: PositiveInt = 256
    """How much a program in the sandbox may print, in KB, counting standard output and standard error together."""
    files_mb: PositiveFloat = 32
    """How much a program in the sandbox may write to files in total, in MB."""
    processes: NonNegativeInt = 16
    """How many extra processes and threads a program in the sandbox may have at once."""
    unconfined: bool = False
    """Whether to run programs without confinement, as is needed on a machine that cannot confine them. They can then
    reach your files and your network, on any machine."""


class SyncSettings(Section):
    every: PositiveInt = 1
    """How many steps pass between sending the learner's weights to the engines that sample."""
    bucket_mb: PositiveFloat = 256
    """The size, in MB, of the pieces in which weights are sent to the engines."""
    max_gap: PositiveFloat | None = None
    """An engine serves new weights only if its log-probs on a test text differ from the learner's by at most this much
    on average. If unset, the limit is 0.001 in fp32 and 0.2 in bf16."""
