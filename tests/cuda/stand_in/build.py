"""`python -m tests.cuda.stand_in.build` compiles the stand-in into this Python environment.

It replaces the environment's CUDA runtime, so that environment is then of no use on a real GPU.
"""

import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

SOURCES = Path(__file__).with_name("library")
PACKAGES = Path(sysconfig.get_path("purelib"))
CUDA = PACKAGES / "nvidia/cu13"
NCCL = PACKAGES / "nvidia/nccl"
BUILT = Path(sys.prefix, "stand-in")
LIBRARY = BUILT / "libcudart.so.13"
FRESH_TENSORS = BUILT / "fresh_tensors.so"
REAL_RUNTIME = BUILT / "real-runtime"
OTHER_NAMES = ("libcuda.so", "libcuda.so.1", "libnvidia-ml.so.1", "libstand-in-nccl.so")

NVIDIA_SMI = """#!/bin/sh
for card in $(seq 0 $((STAND_IN_CARDS - 1))); do
    case "$1" in
        --query-gpu=index,uuid,memory.total) echo "$card, GPU-$card, $STAND_IN_CARD_MIB" ;;
        --query-gpu=name,memory.total,driver_version) echo "$STAND_IN_CARD_NAME, $STAND_IN_CARD_MIB MiB, stand-in" ;;
        *) exit 2 ;;
    esac
done
"""


def exported_functions(library):
    listing = subprocess.run(["nm", "--dynamic", "--defined-only", library], capture_output=True, text=True, check=True)
    return re.findall(r" [TW] ((?:__cuda|cuda[A-Z]|cublas[A-Z]|nccl[A-Z])\w*)", listing.stdout)


def function_names():
    """Every function of the libraries that the stand-in replaces. The driver and NVML come in no wheel."""
    names = set(re.findall(r"\bcu[A-Z]\w+", (CUDA / "include/cuda.h").read_text()))
    for library in (
        REAL_RUNTIME,
        CUDA / "lib/libcublas.so.13",
        CUDA / "lib/libcublasLt.so.13",
        NCCL / "lib/libnccl.so.2",
    ):
        names.update(exported_functions(library))
    for caller in [*PACKAGES.glob("**/pynvml.py"), PACKAGES / "torch/lib/libc10_cuda.so"]:
        names.update(re.findall(r"nvml[A-Z]\w+", caller.read_text("latin-1")))
    return sorted(names)


def compile_library():
    """A function that `library/` does not define returns success, and does nothing."""
    defaults = BUILT / "defaults.c"
    with defaults.open("w") as stream:
        for name in function_names():
            stream.write(f"__attribute__((weak)) long {name}(void) {{ return 0; }}\n")
    subprocess.run(["gcc", "-c", "-fPIC", defaults, "-o", BUILT / "defaults.o"], check=True)

    versions = BUILT / "versions.map"
    versions.write_text(f"{LIBRARY.name} {{ global: cuda*; __cuda*; }};\n")
    command = ["gcc", "-O2", "-Wall", "-Werror", "-shared", "-fPIC", f"-I{CUDA}/include", f"-I{NCCL}/include"]
    # Without -Bsymbolic, a function of the program that has the name of one of our helpers would take its place.
    command += [f"-Wl,-soname,{LIBRARY.name}", f"-Wl,--version-script={versions}", "-Wl,-Bsymbolic"]
    subprocess.run([*command, *SOURCES.glob("*.c"), BUILT / "defaults.o", "-o", LIBRARY], check=True)


def compile_fresh_tensors():
    torch = PACKAGES / "torch"
    command = ["g++", "-std=c++20", "-shared", "-fPIC", f"-I{torch}/include", f"-I{CUDA}/include"]
    command += [SOURCES / "fresh_tensors.cpp", f"-L{torch}/lib", "-lc10_cuda", "-lc10"]
    subprocess.run([*command, "-o", FRESH_TENSORS], check=True)


def point_at_library(path):
    path.unlink(missing_ok=True)
    path.symlink_to(LIBRARY)


def main():
    BUILT.mkdir(exist_ok=True)
    wheel_runtime = CUDA / "lib" / LIBRARY.name
    if not wheel_runtime.is_symlink():
        shutil.copy(wheel_runtime, REAL_RUNTIME)
    compile_library()
    compile_fresh_tensors()
    # vLLM opens whichever copy of the runtime it finds loaded, so the wheels' copies must be the stand-in too.
    for path in [wheel_runtime, *PACKAGES.glob("torchvision.libs/libcudart*")]:
        point_at_library(path)
    for name in OTHER_NAMES:
        point_at_library(BUILT / name)
    (BUILT / "nvidia-smi").write_text(NVIDIA_SMI)
    (BUILT / "nvidia-smi").chmod(0o755)


if __name__ == "__main__":
    main()
