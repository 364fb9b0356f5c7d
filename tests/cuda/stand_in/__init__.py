"""A stand-in for NVIDIA GPUs, on which the real CUDA builds of torch, Triton, DeepSpeed and vLLM run.

It takes the place of the CUDA driver and runtime, cuBLAS, NCCL and NVML. The libraries' checks, compilers and
allocators are real, and only the kernels are skipped. So it shows exceptions, failed compilations, mixed devices,
reserved memory and traffic. It shows nothing about numerics, timing or the order of streams: every value that a kernel
would compute is zero.

    library/          the stand-in itself, in C
    build.py          compiles it into this Python environment
    machine.py        a machine with some cards, on which a test runs its commands
    ledger.py         what each process has held on each card
    replacements.py   the Python code that cannot go on with zeros, and what runs in its place
    sampling.py       the tokens that the engines return

raylrl itself knows nothing of it.
"""
