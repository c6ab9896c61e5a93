"""Message size, algorithm bandwidth and bus bandwidth, as nccl-tests defines them.

The size of a call is the larger of one rank's input and output. Algorithm bandwidth is that size
over the time. Bus bandwidth scales it to what the busiest link must carry, so that it can be held
against the hardware's limit whatever the operation and the number of ranks.
"""

# Ring passes over the message: in each, a rank moves every part but its own.
_PASSES = {"all_reduce": 2} | dict.fromkeys(
    ("all_gather", "reduce_scatter", "all_to_all", "gather", "scatter"), 1
)


def bus_factor(op: str, ranks: int) -> float:
    """Bus over algorithm bandwidth; 1 where the whole message crosses one link, as in broadcast."""
    return _PASSES[op] * (ranks - 1) / ranks if op in _PASSES else 1.0


def algbw(size: int, time_us: float) -> float:
    """Algorithm bandwidth in GB/s (10^9 bytes) of a call of `size` bytes."""
    return size / time_us / 1e3


def busbw(op: str, size: int, time_us: float, ranks: int) -> float:
    """Bus bandwidth in GB/s of a call of `size` bytes."""
    return algbw(size, time_us) * bus_factor(op, ranks)
