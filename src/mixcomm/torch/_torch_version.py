"""Importing this refuses a torch that is too old, before it can fail in some stranger way."""

import torch

if torch.__version__ < "2.8":
    raise ImportError(f"mixcomm.torch needs torch 2.8 or newer, but this is {torch.__version__}")
