"""The Triton kernels of the codecs and the optimizers, beside a device copy and torch operations.

    python benchmarks/gpu_codecs.py                      # everything
    python benchmarks/gpu_codecs.py codecs --dtype bfloat16

A pass's bandwidth is the bytes that it must read and write, over its time. Calls are timed back to
back on the GPU's clock, taking turns with the copy, and the median round counts. Needs one GPU with
16 GiB free, and Triton. The exit status is 1 if a target is missed.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

import torch
from common import check_target, main, new_parser, positive

from mixcomm._gpu import streams
from mixcomm.compress._codecs import CODECS, Codec, blocks_in
from mixcomm.compress._coder import Dither, Feedback, Rounding
from mixcomm.compress._layout import padded
from mixcomm.compress._on_gpu import coder_for
from mixcomm.compress._torch_coder import TorchCoder
from mixcomm.optim._flat import FlatBuffers, contiguous_ranges
from mixcomm.optim._passes import Passes
from mixcomm.optim._variance import Divisors, UnusedBlocks

TARGET = 0.5
CALLS_A_ROUND = 5
TENSORS = 32

Call = Callable[[], object]
Calls = dict[str, tuple[Call, int]]
"""Each pass, and the bytes that it must move."""


def seconds(call: Call) -> float:
    stream = torch.cuda.current_stream()
    call()  # It keeps the GPU busy while the first timed call is issued.
    start = streams.mark_on(stream, timed=True)
    for _ in range(CALLS_A_ROUND):
        call()
    end = streams.mark_on(stream, timed=True)
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / CALLS_A_ROUND


def compare(args: argparse.Namespace, fused: Calls, unfused: Calls) -> Iterator[bool]:
    source = torch.zeros(args.elements, device="cuda")
    copy = partial(torch.empty_like(source).copy_, source)
    for name, (call, nbytes) in fused.items():
        calls: list[Call] = [copy, call, unfused[name][0]]
        rounds = [[*map(seconds, calls)] for _ in range(args.rounds)]
        copying, ours, theirs = map(median, zip(*rounds, strict=True))
        limit = 2 * source.nbytes / copying
        label = f"{name} (torch {nbytes / theirs / limit:.2f}; copy {limit / 1e9:.0f} GB/s)"
        yield check_target(label, nbytes / ours / limit, "", ">=", TARGET)


def codec_passes(coder: TorchCoder, x: torch.Tensor, ranks: int) -> Calls:
    """One rank's passes. Those after a scatter are as long as the others, to outgrow the cache."""
    codec, count = coder.codec, len(x)
    width = -(-blocks_in(count) // ranks) * ranks * codec.block_bytes
    sent, merged = (coder.scratch("payloads", width, "uint8") for _ in range(2))
    feedback, out = Feedback(*x.new_zeros(2, padded(count), dtype=torch.float32)), x.clone()
    coder.encode(x, 1, None, sent, 1)
    received = sent.repeat(ranks)
    calls: Calls = {}
    for name, rounding in roundings(codec, feedback).items():
        errors = 2 * feedback.errors.nbytes if rounding is feedback else 0
        encode = partial(coder.encode, x, 1, rounding, sent, ranks)
        calls[f"encode, {name}"] = encode, x.nbytes + errors + width
        if name != "nearest" or not codec.has_feedback:
            merge = partial(coder.merge, received, count, ranks, rounding, merged)
            calls[f"merge, {name}"] = merge, received.nbytes + errors + width
    if not codec.needs_feedback:
        add_up = partial(coder.sum, received, ranks, 0, x, 1, ranks, out)
        calls["sum"] = add_up, (ranks - 1) * width + 2 * x.nbytes
    return calls | {"decode": (partial(coder.decode, sent, ranks, out), width + x.nbytes)}


def roundings(codec: Codec, feedback: Feedback[torch.Tensor]) -> dict[str, Rounding[torch.Tensor]]:
    if codec.needs_feedback:
        return {"feedback": feedback}
    if codec.has_feedback:
        return {"feedback": feedback, "stochastic": Dither(0), "nearest": None}
    return {"nearest": None}


def codecs(args: argparse.Namespace) -> Iterator[bool]:
    x = torch.randn(args.elements, dtype=getattr(torch, args.dtype), device="cuda")
    for codec in CODECS.values():
        print(
            f"{codec.name} of {args.dtype} on {args.ranks} ranks, as a share of a copy", flush=True
        )
        coders = coder_for(codec, x.device), TorchCoder(codec, x.device)
        if type(coders[0]) is TorchCoder:
            sys.exit("Triton is missing, or cannot run here")
        yield from compare(args, *(codec_passes(coder, x, args.ranks) for coder in coders))


def step_passes(kind: type[Passes], flat: FlatBuffers) -> Calls:
    passes = kind(flat, Divisors(flat["variance"]), UnusedBlocks(flat["variance"]))
    (part,) = ranges = contiguous_ranges(flat.entries)
    size = part.entries[0].param.element_size()
    weights = size if size == 4 else size + 4  # With the remainder.
    calls: Calls = {
        "local update": (partial(passes.read_gradients, None, 0, ranges, 2), size + 12),
        "exact step": (partial(passes.exact_step, ranges, descend=True), 20 + 2 * weights),
        "frozen step": (partial(passes.frozen_step, ranges), 12 + 2 * weights),
        "0/1 local step": (partial(passes.local_step, part, 0.1, descend=True), 24 + 2 * weights),
        "0/1 sync step": (partial(passes.sync_step, part), 16 + weights),
        "LAMB's ratios": (partial(passes.measure_frozen_updates, ranges), 28 + size),
        "descent": (partial(passes.descend, ranges), 4 + 2 * weights),
    }
    return {name: (call, nbytes * flat.length) for name, (call, nbytes) in calls.items()}


def optimizers(args: argparse.Namespace) -> Iterator[bool]:
    from mixcomm.optim._triton_passes import TritonPasses

    print(f"a step of {TENSORS} tensors of {args.dtype}, as a share of a copy", flush=True)
    group = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
    group |= {"bias_correction": True, "eps_inside_sqrt": False}
    state = {"step": 9, "variance_step": 9, "lr_sum": 1e-3, "decay": 1.0}
    shape, dtype = (TENSORS, -(-args.elements // TENSORS)), getattr(torch, args.dtype)
    members = []
    for param in torch.randn(shape, dtype=dtype, device="cuda"):
        param.grad = torch.randn_like(param)
        members.append((param, group, state | {"anchor": param.to(torch.float32, copy=True)}))
    flat = FlatBuffers(members, ["momentum", "variance", "drift", "fresh_variance"])
    flat["variance"].fill_(1)
    yield from compare(args, step_passes(TritonPasses, flat), step_passes(Passes, flat))


def parse_arguments() -> argparse.Namespace:
    parser = new_parser(__doc__, (codecs, optimizers))
    add = parser.add_argument
    add("--elements", type=positive, default=1 << 27, help="in a pass (default: 2^27)")
    add("--dtype", choices=("float32", "bfloat16", "float16"), default="float32")
    add("--ranks", type=positive, default=2, help="whose payloads are summed (default: 2)")
    add("--rounds", type=positive, default=5, help="turns that each call takes (default: 5)")
    return parser.parse_args()


if __name__ == "__main__":
    arguments = parse_arguments()
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a GPU")
    sys.exit(main(arguments, []))
