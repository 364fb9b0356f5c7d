"""Each role's peak memory, from its model's shape and its settings. docs/memory.md says what is counted."""

import math
from dataclasses import dataclass

from raylrl.actors.cpu import CPU_KV_CACHE_BYTES
from raylrl.actors.scorer import TEXTS_PER_PASS
from raylrl.cluster.gpu_memory import GB
from raylrl.config.settings import TEACHER
from raylrl.learner.head import LOGITS_PER_CHUNK
from raylrl.learner.packing import MAX_KEYS_PER_TOKEN
from raylrl.learner.tiling import tile_tokens
from raylrl.models.weights import compute_dtype
from raylrl.sizing.roles import Role, roles_of
from raylrl.tasks.job import Job

FP32 = 4

# Python, the libraries and the heap's gaps. Fitted by benchmarks/memory.py.
CPU_RUNTIME_GB = {"learner": 1.0, "engines": 0.55, "scorer": 0.55}
# Allowances: for a CUDA context with its workspaces, and for vLLM's further processes or its CUDA graphs.
GPU_RUNTIME_GB, GPU_VLLM_RUNTIME_GB, CPU_VLLM_RUNTIME_GB = 1.0, 1.5, 2.0
CHUNK_BYTES_PER_LOGIT = 3 * FP32  # The products, and two buffers.
UNCHUNKED_BYTES_PER_LOGIT = 6 * FP32  # Autograd also keeps the entropy's two factors, and makes a gradient.
# Sizes in elements. The first repeats that of learner/zero.py, which takes seconds to import. The rest are
# DeepSpeed's defaults.
CPU_BUCKET = 2**24
GPU_BUCKET = 5 * 10**8
MAX_GATHERED = 10**9
SUB_GROUP = 10**9
# Master weights, their gradient and Adam's moments, in fp32. Then, at stage 3, the fp32 sum of the micro-batches'
# gradients, and below it that sum and a copy of the weights, both in bf16.
OFFLOADED_BYTES = 5 * FP32
# In plain torch, the delta rule saves about this many hidden widths for a token, and two states for a chunk.
RECURRENT_WIDTHS, RECURRENT_CHUNK = 20, 64
VLLM_BATCHED_TOKENS = 2048  # AsyncLLM's default.
VLLM_ADAPTERS = 2
VLLM_BLOCK_TOKENS = 16
SAMPLING_BYTES_PER_LOGIT = 4 * FP32  # The logits, their log-softmax, its exponential, and a sum or a sort.


def runtime_bytes(role: Role) -> float:
    if role.gpus:
        return GB * (GPU_VLLM_RUNTIME_GB if role.is_vllm else GPU_RUNTIME_GB)
    return GB * (CPU_VLLM_RUNTIME_GB if role.is_vllm else CPU_RUNTIME_GB[role.kind])


def element_bytes(role: Role) -> int:
    """Of its arithmetic. A GPU is taken to have bf16, and a CPU to be like this one."""
    if role.model.dtype == "auto" and role.kind == "scorer":
        return FP32
    if role.model.dtype == "auto" and role.gpus:
        return 2
    return compute_dtype(role.model.dtype, "cpu").itemsize


def micro_batch_tokens(role: Role) -> int:
    """The most that one worker can hold: its part of a sequence, however far that exceeds the budget."""
    budget = role.model.learner.micro_batch_tokens
    if not role.is_policy:
        return max(min(budget, 2 * role.context * role.settings.reward_model.pairs), 2 * role.context)
    own = math.ceil(role.context / role.model.learner.sequence_parallel)
    return max(budget, own) if role.shape.is_packed else role.context


def layer_bytes_per_token(role: Role) -> int:
    """What autograd saves in one layer: the mean over a hybrid's two kinds."""
    shape, size, architecture = role.shape, element_bytes(role), role.shape.architecture
    norms = 2 * shape.hidden * (size if role.model.learner.tiled_mlp else FP32 + (0 if shape.is_adapted else size))
    keys_per_token = min(role.settings.batch.group_size, MAX_KEYS_PER_TOKEN) if shape.is_packed else 1
    parts = role.model.learner.sequence_parallel  # Workers that outnumber the key heads hold copies of them.
    attention = sum(
        2 * it.head_dim * (it.heads + max(it.key_heads, parts) * keys_per_token) for it in architecture.attention
    )
    recurrent = FP32 * (
        RECURRENT_WIDTHS * shape.hidden * architecture.recurrent_layers
        + 2 * architecture.recurrent_state / RECURRENT_CHUNK
    )
    gating, inner = (0, 0) if role.model.learner.tiled_mlp else (_gating(role), shape.feed_forward)
    # A trained linear map keeps its input. Maps with the same input share it.
    distinct_inputs = 2 * shape.hidden + shape.widest.heads * shape.widest.head_dim + inner
    inputs = min(shape.trained_inputs, distinct_inputs) if shape.is_adapted else distinct_inputs
    return int(norms + (size * attention + recurrent) / shape.layers + size * (gating + inputs))


def _gating(role: Role) -> int:
    """Each expert that a token visits gets a copy of it, and gives an output that is then weighted."""
    shape, architecture = role.shape, role.shape.architecture
    return 3 * shape.feed_forward + (2 * shape.hidden * architecture.experts_per_token if architecture.experts else 0)


def _layer_input_bytes(role: Role) -> int:
    """What checkpointing keeps of a micro-batch."""
    return micro_batch_tokens(role) * role.shape.layers * role.shape.hidden * element_bytes(role)


def _offloads_activations(role: Role) -> bool:
    return role.model.learner.offload_activations and role.gpus > 0


def activation_bytes(role: Role) -> int:
    """Beside what is saved, the gradients that flow through one layer or tile take as much as its own activations."""
    shape, learner, tokens = role.shape, role.model.learner, micro_batch_tokens(role)
    layer = tokens * layer_bytes_per_token(role)
    if learner.recomputes_layers:  # Every layer's input, and one layer computed again.
        saved = (0 if _offloads_activations(role) else _layer_input_bytes(role)) + layer
    else:
        saved = shape.trained_layers * layer
    tiled = tile_tokens(learner.micro_batch_tokens) if learner.tiled_mlp else 0
    return saved + layer + 2 * tiled * element_bytes(role) * (_gating(role) + shape.feed_forward)


def head_bytes(role: Role) -> int:
    """A policy's logits, and the gradient of its head while that is being summed."""
    if not role.is_policy:
        return 0
    shape, tokens = role.shape, micro_batch_tokens(role)
    if not shape.chunks_head:
        return min(tokens, role.model.sampling.max_tokens) * shape.vocabulary * UNCHUNKED_BYTES_PER_LOGIT
    logits = min(tokens * shape.vocabulary, LOGITS_PER_CHUNK["cuda" if role.gpus else "cpu"])
    gradient = 0 if shape.is_adapted else shape.vocabulary * shape.hidden * element_bytes(role)
    return logits * CHUNK_BYTES_PER_LOGIT + gradient


def learner_bytes(role: Role) -> dict[str, float]:
    """At the higher of its two peaks: a backward pass that adds to earlier gradients, or the update."""
    resident = {
        "weights": _weights(role),
        "gradients": _gradients(role),
        "optimiser": _optimiser(role),
        "reference": _reference(role),
    }
    backward = {"activations": activation_bytes(role), "head": head_bytes(role), "buffers": _backward_buffers(role)}
    update = {"buffers": _update_buffers(role)}
    peak = max(backward, update, key=lambda parts: sum(parts.values()))
    return resident | peak | {"runtime": runtime_bytes(role)}


def host_bytes(role: Role) -> float:
    """What one worker offloads."""
    # Activations lie in pinned memory, which torch rounds up to a power of two.
    activations = 2 * _layer_input_bytes(role) if _offloads_activations(role) else 0
    if not _is_offloaded(role):
        return activations
    reference = _trained_weights(role) if role.is_policy and role.settings.kl.coef else 0
    return OFFLOADED_BYTES * role.shape.trained / role.model.learner.workers + reference + activations


def _trained_weights(role: Role) -> float:
    learner = role.model.learner
    return element_bytes(role) * role.shape.trained / (learner.workers if learner.zero == 3 else 1)


def _weights(role: Role) -> float:
    learner = role.model.learner
    frozen = _held_bytes(role, role.shape.frozen) / (learner.workers if learner.zero == 3 else 1)
    return frozen + _trained_weights(role)


def _is_offloaded(role: Role) -> bool:
    """Without a GPU, what is offloaded stays in the same memory."""
    return role.model.learner.offload and role.gpus > 0


def _shard(role: Role) -> float:
    """The elements that this worker updates on its device."""
    learner = role.model.learner
    return 0 if _is_offloaded(role) else role.shape.trained / (learner.workers if learner.zero else 1)


def _gradients(role: Role) -> float:
    stage, size = role.model.learner.zero, element_bytes(role)
    if stage == 1:  # Whole. In bf16, autograd's own stay allocated beside their fp32 sum.
        return role.shape.trained * (FP32 + (size if size < FP32 else 0))
    if stage == 2 and size < FP32:  # Even with offload, DeepSpeed keeps their fp32 sum on the GPU.
        return FP32 * role.shape.trained / role.model.learner.workers
    return FP32 * _shard(role)


def _optimiser(role: Role) -> float:
    """Adam's two moments, and the master weights, unless those are the model's own."""
    return FP32 * _shard(role) * (3 if role.model.learner.zero or element_bytes(role) < FP32 else 2)


def _reference(role: Role) -> float:
    return _trained_weights(role) if role.is_policy and role.settings.kl.coef and not _is_offloaded(role) else 0


def _backward_buffers(role: Role) -> float:
    shape, stage, size = role.shape, role.model.learner.zero, element_bytes(role)
    if shape.quantized:  # One layer's weights, unpacked, and the steps on the way to that.
        return 2 * size * shape.quantized / shape.layers
    if stage < 2:
        return 0
    bucket = _tuned(role, "reduce_bucket_size", GPU_BUCKET if role.gpus else CPU_BUCKET)
    at_once = min(max(bucket, shape.largest), shape.trained)  # A tensor that overfills the bucket is reduced whole.
    if stage == 2:
        buckets = 2 if role.gpus else 1  # On a GPU, one is filled while the other is reduced.
        own_shard = FP32 * _shard(role) if size == FP32 else 0  # In fp32, it is complete before it joins the sum.
        return size * (buckets * bucket + at_once) + own_shard
    # The gradients are scaled and then laid out by rank, which takes two copies. The worker's own part becomes fp32.
    reduced = size * (bucket + 2 * at_once) + FP32 * at_once / role.model.learner.workers
    return reduced + size * min(shape.parameters, _tuned(role, "stage3_max_live_parameters", MAX_GATHERED))


def _update_buffers(role: Role) -> float:
    """The gradients, flattened."""
    learner = role.model.learner
    if learner.zero == 0:
        return FP32 * min(role.shape.trained, GPU_BUCKET) if learner.workers > 1 else 0
    if learner.zero == 3:
        return FP32 * min(_shard(role), _tuned(role, "sub_group_size", SUB_GROUP))
    return FP32 * _shard(role) if element_bytes(role) == FP32 else 0  # In bf16 they are summed flat already.


def _tuned(role: Role, key: str, default: int) -> float:
    value = role.model.learner.deepspeed.get("zero_optimization", {}).get(key)
    return value if isinstance(value, int | float) else default


def engine_bytes(role: Role) -> dict[str, float]:
    streams = role.model.sequences_at_once
    if role.is_vllm:
        tokens = role.model.engine_kwargs.get("max_num_batched_tokens") or VLLM_BATCHED_TOKENS
        cache = fixed_cache_bytes(role) or context_cache_bytes(role)
    else:  # It prefills one prompt at a time. Its prefix cache holds at most as much as a full batch.
        tokens, cache = role.context, 2 * streams * context_cache_bytes(role)
    logits = streams * role.shape.vocabulary * SAMPLING_BYTES_PER_LOGIT
    if role.name == TEACHER and role.settings.distill.coef:  # It has logits and log-probs for each token that it reads.
        logits = max(logits, min(tokens, role.context) * role.shape.vocabulary * 2 * FP32)
    return {
        "weights": _engine_weights(role),
        "cache": cache,
        "activations": _forward_bytes(role, tokens) + logits,
        "buffers": _sync_buffers(role),
        "runtime": runtime_bytes(role),
    }


def scorer_bytes(role: Role) -> dict[str, float]:
    """A call is taken to hold a group's texts and as many references."""
    shape, size = role.shape, element_bytes(role)
    tokens = min(2 * role.settings.batch.group_size, TEXTS_PER_PASS) * role.context
    # BERTScore's hidden states, or a decoder's cache.
    kept = shape.layers * max(shape.hidden, 2 * shape.widest.key_heads * shape.widest.head_dim)
    return {
        "weights": size * shape.parameters,
        "activations": _forward_bytes(role, tokens) + size * tokens * kept,
        "runtime": runtime_bytes(role),
    }


def context_cache_bytes(role: Role) -> int:
    return sequence_cache_bytes(role, role.context)


def least_cache_bytes(role: Role) -> int:
    """With less, vLLM refuses to start: whole blocks for one sequence of full length, and one that it keeps back.

    While it prefills, a window also holds a batch's tokens. A hybrid's blocks are as large as its recurrent state.
    """
    tokens = VLLM_BLOCK_TOKENS * (math.ceil(role.context / VLLM_BLOCK_TOKENS) + 1)
    batch = role.model.engine_kwargs.get("max_num_batched_tokens") or VLLM_BATCHED_TOKENS
    return sequence_cache_bytes(role, tokens, batch + VLLM_BLOCK_TOKENS) + 3 * sequence_cache_bytes(role, 0)


def sequence_cache_bytes(role: Role, tokens: float, beyond_window: int = 0) -> int:
    """One sequence's keys, values and recurrent state. GPUs that outnumber the key heads hold copies of them.

    Only vLLM forgets what has left a window, and keeps latent attention's keys compressed.
    """
    architecture, options = role.shape.architecture, role.model.engine_kwargs if role.is_vllm else {}
    size, parts = 1 if str(options.get("kv_cache_dtype")).startswith("fp8") else element_bytes(role), role.width
    elements = 0.0
    for layer in architecture.attention:
        kept = min(tokens, layer.window + beyond_window) if layer.window and role.is_vllm else tokens
        elements += kept * ((role.is_vllm and layer.latent) or 2 * max(layer.key_heads // parts, 1) * layer.head_dim)
    return int(size * elements + FP32 * architecture.recurrent_state / parts)


def fixed_cache_bytes(role: Role) -> int | None:
    """vLLM's cache, unless that is to be whatever `gpu_memory_utilization` leaves."""
    return role.model.engine_kwargs.get("kv_cache_memory_bytes") or (None if role.gpus else CPU_KV_CACHE_BYTES)


def _engine_weights(role: Role) -> float:
    adapter = role.shape.trained if role.shape.is_adapted else 0
    base = _held_bytes(role, role.shape.parameters - adapter) / role.model.tensor_parallel
    return base + adapter * element_bytes(role) * (VLLM_ADAPTERS if role.is_vllm else 1)


def _held_bytes(role: Role, parameters: int) -> float:
    """Of so many parameters, among which are all the quantised ones."""
    shape = role.shape
    return element_bytes(role) * (parameters - shape.quantized) + shape.quantized * shape.quantized_bits / 8


def _forward_bytes(role: Role, tokens: int) -> float:
    """Without gradients, only one layer's tensors are alive, and its feed-forward part has the most."""
    shape, parts = role.shape, role.model.tensor_parallel
    return tokens * element_bytes(role) * (4 * shape.hidden + 3 * shape.feed_forward / parts)


def _sync_buffers(role: Role) -> float:
    """New weights arrive a bucket at a time, and no tensor is split between buckets."""
    if not role.is_policy or role.shape.is_adapted:
        return 0
    shape, size = role.shape, element_bytes(role)
    bucket = min(max(role.settings.sync.bucket_mb * 2**20, size * shape.largest), size * shape.trained)
    if not (role.is_vllm and role.gpus):
        return bucket
    # vLLM keeps a layer's tensors until the next bucket shows that it has them all. It then makes its own part anew.
    layer = size * (shape.parameters - shape.vocabulary * shape.hidden) / shape.layers
    return max(layer, bucket) + bucket + layer / role.model.tensor_parallel


PARTS_IN_BYTES = {"learner": learner_bytes, "engines": engine_bytes, "scorer": scorer_bytes}


@dataclass(frozen=True)
class Estimate:
    """One process of a role at its peak: on its GPU if it has one, and else its resident size."""

    role: str
    gpus: float
    """The process's share of a GPU."""
    parts: dict[str, float]
    """In GB of 2**30 bytes."""

    @property
    def gb(self) -> float:
        return sum(self.parts.values())


def estimate(job: Job) -> list[Estimate]:
    """For every hosted role of a run. It reads the models' configs, and no weights."""
    return [estimate_of(role) for role in roles_of(job)]


def sleeping_bytes(role: Role) -> float:
    """What one process moves off its device between its turns."""
    if role.kind != "learner":
        return PARTS_IN_BYTES[role.kind](role)["weights"]
    # Stages 1 and 3 keep their gradients' buffers from step to step, and stage 3 also its bucket.
    bucket = element_bytes(role) * _tuned(role, "reduce_bucket_size", GPU_BUCKET)
    gradients = {1: FP32 * role.shape.trained, 3: _gradients(role) + bucket}.get(role.model.learner.zero, 0)
    return _weights(role) + _optimiser(role) + _reference(role) + gradients


def peak_on_cpus_gb(job: Job) -> float:
    """Of all the roles that have no GPU, together on one machine. Between its turns, a role keeps only its runtime."""
    awake, extras = 0.0, [0.0]
    for role in (it for it in roles_of(job) if not it.gpus):
        gb, processes = estimate_of(role).gb, role.processes * role.width
        is_learner = role.kind == "learner"
        least = runtime_bytes(role) / GB if job.settings.takes_turns(role.name, learner=is_learner) else gb
        least = gb if role.is_vllm else least  # Its CPU build frees nothing.
        awake, extras = awake + least * processes, [*extras, (gb - least) * processes]
    return awake + max(extras)


def estimate_of(role: Role) -> Estimate:
    parts = PARTS_IN_BYTES[role.kind](role)
    return Estimate(str(role), role.gpus, {name: size / GB for name, size in parts.items() if size})
