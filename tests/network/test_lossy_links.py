"""Links with delay and loss."""

import struct
import time

import numpy as np
import pytest

import mixcomm
from tests.conformance.cases import COLLECTIVES, POINT_TO_POINT, Case, check_cases
from tests.support import delay_line
from tests.support.pool import own_hosts

DELAY = 0.01


def test_a_loss_takes_one_packet_out_of_a_frame():
    def frame(sequence, data, flags):
        virtio, ethernet = struct.pack("4xH4x", 4), bytes(14)
        ip = struct.pack("!BxH16x", 0x45, 40 + len(data))
        checksum = 0xFFFF - sum(struct.unpack("!10H", ip))
        tcp = struct.pack("!4xI4xBB6x", sequence, 0x50, flags)
        return virtio + ethernet + ip[:10] + struct.pack("!H", checksum) + ip[12:] + tcp + data

    whole = frame((1 << 32) - 4, b"aaaabbbbccccddddee", delay_line.FIN)
    losses = iter([False, False, True, False, False])
    assert delay_line.survivors(whole, losses.__next__) == [
        frame((1 << 32) - 4, b"aaaabbbb", 0),
        frame(8, b"ddddee", delay_line.FIN),
    ]


def retransmissions():
    with open("/proc/net/snmp") as file:
        names, counts = (line.split() for line in file if line.startswith("Tcp:"))
    return int(counts[names.index("RetransSegs")])


def live_a_whole_job(_):
    """Returns the time of four barriers, and how many packets this host sent again."""
    with mixcomm.init(backend="native") as comm:
        check_cases(comm, [Case(op, 100_003, "int32") for op in COLLECTIVES + POINT_TO_POINT])
        with comm.split(0, key=-comm.rank) as backwards:
            check_cases(backwards, [Case("all_reduce", 5)])
        began = time.monotonic()
        for _ in range(4):
            comm.barrier()
        seconds = time.monotonic() - began
        # The sender closes with this still on its way.
        x = np.arange(1 << 18) * (comm.rank == 0)
        if comm.rank != 1:
            comm.recv(x, 0) if comm.rank else comm.send(x, 2)
            assert (x == np.arange(1 << 18)).all()
    return seconds, retransmissions()


@pytest.mark.slow
def test_a_job_runs_from_init_to_close(own_ranks):
    pool = own_ranks(3, launch=own_hosts((2, 1), delay=DELAY, loss=0.01))
    for seconds, sent_again in pool.run(live_a_whole_job):
        assert seconds > 2 * DELAY
        assert sent_again > 0
