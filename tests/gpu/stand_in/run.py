"""Runs a command with two GPUs that are made of host memory.

    PYTHONPATH=.venv/torch-2.14.1 python tests/gpu/stand_in/run.py pytest tests/gpu
    PYTHONPATH=.venv/torch-2.14.1 python tests/gpu/stand_in/run.py mixcomm run -n 2 train.py

It needs a build of torch for CUDA 13, and compiles three libraries the first time:

- libcuda.so.1 answers for CUDA's runtime. A stream is a thread, and a cycle of `torch.cuda._sleep`
  is a nanosecond. Events, copies and graphs work, and launching a compiled kernel is an error.
- libcollectives.so answers for NCCL, under both torch's ProcessGroupNCCL and nccl4py.
- liboperators.so runs torch's CPU kernels on those streams, in place of its CUDA kernels.

The command and all its children get them, and find their folder in CUDA_STAND_IN. Triton is hidden.
CUDA_VISIBLE_DEVICES=0 leaves one GPU.
"""

import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent


def folder_of(package):
    spec = importlib.util.find_spec(package)
    if not spec:
        sys.exit(f"The stand-in needs a build of torch for CUDA 13, which brings {package}")
    return Path(spec.submodule_search_locations[0])


def build():
    """The folder of the libraries, which are compiled once for each source and torch."""
    torch = folder_of("torch")
    # Triton has the headers that the others include from crt/.
    headers = [folder_of("triton") / "backends/nvidia/include", torch / "include"]
    headers[:0] = [folder_of(f"nvidia.{name}") / "include" for name in ("cu13", "nccl")]
    sources = [torch / "version.py", *sorted(filter(Path.is_file, HERE.iterdir()))]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    folder = HERE.parents[2] / "build/stand-in" / digest[:16]
    if folder.exists():
        return folder

    runtime = ["devices.cpp", "streams.cpp", "capture.cpp", "memory.cpp", "launches.cpp"]
    linked_to_torch = [f"-L{torch}/lib", "-ltorch_cpu", "-lc10", "-lc10_cuda"]
    # nccl.h includes three headers that need more than the wheels have, and uses none of them.
    skipped = [f"-D__CUDA_{name}_H__" for name in ("FP16", "BF16", "FP8")]
    libraries = {
        "libcuda.so.1": ["-O1", *runtime],
        "libcollectives.so": ["-O1", "-fwrapv", *skipped, "nccl.cpp"],
        "liboperators.so": ["-O0", "operators.cpp", *linked_to_torch],
    }
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-shared", "-fPIC", "-Wall"]
    command += [f"-isystem{path}" for path in headers]
    folder.parent.mkdir(parents=True, exist_ok=True)
    partial = Path(tempfile.mkdtemp(dir=folder.parent))
    try:
        compilers = [
            subprocess.Popen(
                [*command, *rest, f"-Wl,-soname,{name}", "-o", partial / name], cwd=HERE
            )
            for name, rest in libraries.items()
        ]
        if any([compiler.wait() for compiler in compilers]):  # noqa: C419 (All must end first.)
            sys.exit("The stand-in did not compile")
        if not folder.exists():
            partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return folder


def main(command):
    folder = build()
    os.environ["CUDA_STAND_IN"] = str(folder)
    for variable, first in {
        "LD_PRELOAD": f"{folder}/libcuda.so.1:{folder}/libcollectives.so",
        "PYTHONPATH": f"{HERE}/site",
    }.items():
        os.environ[variable] = ":".join(filter(None, [first, os.environ.get(variable)]))
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(sys.argv[1:] or sys.exit(__doc__))
