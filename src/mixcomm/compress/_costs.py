"""What a codec costs in bytes and in time, for the commands that advise on it."""

import time

import numpy as np

from mixcomm.compress._codecs import blocks_in, codec_named
from mixcomm.compress._coder import HOST_DTYPES, Feedback, KernelCoder, ScratchPool, new_errors
from mixcomm.compress._layout import ShardLayout, padded


def wire_bytes(codec: str, count: int, peers: int) -> int:
    """What each of `peers` sends to the others in one call."""
    return 2 * (peers - 1) * -(-blocks_in(count) // peers) * codec_named(codec).block_bytes


def codec_seconds(codec: str, count: int, peers: int, dtype: str = "float32") -> float:
    """One rank's encoding, merging and decoding for one call in host memory: the best of three."""
    coder = KernelCoder(codec_named(codec), ScratchPool())
    x, owned = np.ones(count, HOST_DTYPES[dtype]), ShardLayout(0, 1, 0, peers).owns(count)
    if dtype == "bfloat16":
        x[:] = 0x3F80  # One again: a 1 in these bits is subnormal, which some CPUs are slow on.
    sent, reduced = (Feedback(*(new_errors(padded(n)) for _ in range(2))) for n in (count, owned))
    merged = np.empty(-(-blocks_in(count) // peers) * coder.codec.block_bytes, np.uint8)
    payloads = np.empty(peers * len(merged), np.uint8)

    def once() -> float:
        start = time.perf_counter()
        coder.encode(x, 1, sent, payloads, peers)
        coder.merge(payloads, owned, 1, reduced, merged)
        coder.decode(payloads, peers, x)
        return time.perf_counter() - start

    return min(once() for _ in range(3)) if count else 0.0
