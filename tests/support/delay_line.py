"""A cable with delay and loss between two TAP devices, for kernels that lack netem.

    python delay_line.py NEAR FAR DELAY LOSS SEED

It makes both devices and prints "ready". What is sent on FAR arrives on NEAR after DELAY seconds,
less a share LOSS of the packets. What is sent on NEAR arrives on FAR at once.

TCP over IPv4 passes in frames of up to 64 KiB, as with a card's segmentation offload, or the cost
of each packet would set the rate. A loss still takes only one packet out of such a frame.
"""

import contextlib
import fcntl
import itertools
import os
import random
import select
import struct
import sys
import time
from collections import deque

# From linux/if_tun.h.
TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0
IFF_TAP, IFF_NO_PI, IFF_VNET_HDR = 0x2, 0x1000, 0x4000
TUN_F_CSUM, TUN_F_TSO4 = 0x1, 0x2
# Where the headers begin, after a virtio_net_hdr and Ethernet's.
IP, TCP = 24, 44
FIN = 0x1
LONGEST_FRAME = IP + (1 << 16)


def open_tap(name):
    tap = os.open("/dev/net/tun", os.O_RDWR)
    request = struct.pack("16sH22x", name.encode(), IFF_TAP | IFF_NO_PI | IFF_VNET_HDR)
    fcntl.ioctl(tap, TUNSETIFF, request)
    fcntl.ioctl(tap, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4)
    return tap


def survivors(frame, is_lost):
    """The frames that are left once `is_lost()` has been asked about each packet of `frame`."""
    (packet_bytes,) = struct.unpack_from("H", frame, 4)  # gso_size, which is 0 for a lone packet
    if not packet_bytes:
        return [] if is_lost() else [frame]
    start = TCP + 4 * (frame[TCP + 12] >> 4)
    packets = range(start, len(frame), packet_bytes)
    runs = [list(run) for lost, run in itertools.groupby(packets, lambda _: is_lost()) if not lost]
    return [cut(frame, start, run[0], run[-1] + packet_bytes) for run in runs]


def cut(frame, start, begin, end):
    """The frame with only the data from `begin` to `end`. Nobody checks TCP's checksum here."""
    header, data = bytearray(frame[:start]), frame[begin:end]
    (sequence,) = struct.unpack_from("!I", header, TCP + 4)
    struct.pack_into("!I", header, TCP + 4, (sequence + begin - start) % (1 << 32))
    if end < len(frame):
        header[TCP + 13] &= ~FIN
    struct.pack_into("!H", header, IP + 2, start - IP + len(data))
    struct.pack_into("!H", header, IP + 10, 0)
    struct.pack_into("!H", header, IP + 10, -int.from_bytes(header[IP:TCP], "big") % 0xFFFF)
    return header + data


def deliver(tap, frame):
    with contextlib.suppress(OSError):  # The device is down.
        os.write(tap, frame)


def carry(near, far, delay, is_lost):
    on_the_way = deque()
    while True:
        wait = max(on_the_way[0][0] - time.monotonic(), 0) if on_the_way else None
        ready = select.select([near, far], [], [], wait)[0]
        if near in ready:
            deliver(far, os.read(near, LONGEST_FRAME))
        if far in ready:
            due = time.monotonic() + delay
            frames = survivors(os.read(far, LONGEST_FRAME), is_lost)
            on_the_way.extend((due, frame) for frame in frames)
        while on_the_way and on_the_way[0][0] <= time.monotonic():
            deliver(near, on_the_way.popleft()[1])


def main(near, far, delay, loss, seed):
    taps, draw, share = (open_tap(near), open_tap(far)), random.Random(seed).random, float(loss)
    # On a busy machine, waiting for a core made a round trip of 20 ms take 80.
    with contextlib.suppress(PermissionError):
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    print("ready", flush=True)
    carry(*taps, float(delay), lambda: draw() < share)


if __name__ == "__main__":
    main(*sys.argv[1:])
