# For 1 GPUs, by an estimate of each role's memory.
models:
  policy:
    alias: null
    path: /tmp/pytest-of-root/pytest-9/test_a_deterministic_hybrid_is1/hybrid
    engine: transformers
    learner:
      offload: false
      zero: 0
      gradient_checkpointing: false
      micro_batch_tokens: 8192
      tiled_mlp: false
      sequence_parallel: 1
      offload_activations: false
      gpus: 0.378
      max_gpu_memory_gb: 75.9
    engine_kwargs:
      max_num_seqs: 64
    gpus: 0.621
    max_gpu_memory_gb: 77.1
task: /work/main/examples/brevity.py
data:
  train: /tmp/pytest-of-root/pytest-9/test_a_deterministic_hybrid_is1/rows.jsonl
cluster:
  gpu_memory_gb: 80
deterministic: true
profile: gpu
colocate: false
