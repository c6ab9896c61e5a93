"""Python runs this first in every process on the stand-in."""

import ctypes
import os
import sys
from pathlib import Path

# Triton's kernels cannot be launched here.
sys.modules["triton"] = None

# mixcomm looks for a driver before it offers a GPU backend.
_exists = os.path.exists
os.path.exists = lambda path: path == "/dev/nvidiactl" or _exists(path)


def replace_kernels():
    """`import torch` ends by calling this, through the entry point in the folder beside it."""
    import torch

    ctypes.CDLL(Path(os.environ["CUDA_STAND_IN"], "liboperators.so"))
    # These have no CPU operator to stand for them.
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
