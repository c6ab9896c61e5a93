"""A compressed call on GPU tensors: the stream that it runs on, and its coder."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from mixcomm._gpu import streams
from mixcomm._gpu.launch import Launch
from mixcomm.compress import _triton
from mixcomm.compress._codecs import Codec
from mixcomm.compress._torch_coder import TorchCoder


def run_beside_caller(
    tensors: Sequence[Tensor],
    codec: Codec,
    run: Callable[[TorchCoder, list[Tensor]], None],
    launch: Launch,
    stream: streams.Stream,
) -> streams.Event:
    """Queue `run(coder, tensors)` on `stream`, behind the caller's, and return its end.

    It gets them flat, and writes to the first.
    """
    out = tensors[0]

    @torch.inference_mode()
    def work() -> None:
        flats = [x.resolve_neg().contiguous().view(-1) for x in tensors]
        run(coder_for(codec, out.device), flats)
        if flats[0].data_ptr() != out.data_ptr():
            out.copy_(flats[0].view(out.shape))
        for x in tensors:
            x.record_stream(stream)

    return launch.record(work, beside=stream)


@cache
def coder_for(codec: Codec, device: torch.device) -> TorchCoder:
    def fused() -> TorchCoder:
        from mixcomm.compress._triton.coder import TritonCoder

        return TritonCoder(codec, device).tried()

    return _triton.if_it_works(fused, device) or TorchCoder(codec, device)
