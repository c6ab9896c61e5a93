"""Which cable Gloo takes when hosts are joined by two."""

import os
import re
from pathlib import Path
from unittest import mock

import numpy as np

import mixcomm
from tests.launch.jobs import add_cable
from tests.support.hosts import INTERFACE
from tests.support.pool import RankPool, ranks_on

BYTES = 1 << 20


def bytes_received():
    counters = re.findall(r"(\w+): *(\d+)", Path("/proc/self/net/dev").read_text())
    return {name: int(count) for name, count in counters}


def cables_taken(_, variables):
    with mock.patch.dict(os.environ, variables), mixcomm.init(backend="gloo") as comm:
        before = bytes_received()
        comm.barrier()
        comm.all_reduce(np.ones(BYTES // 8))
        return [name for name, count in bytes_received().items() if count - before[name] >= BYTES]


def test_the_interface_setting_steers_gloo_unless_it_has_its_own(cluster):
    add_cable(cluster, "fast0", ["10.6.0.1/24", "10.6.0.2/24"])
    with RankPool(2, launch=ranks_on(cluster, [1, 1])) as pool:
        for variables, cable in [
            ({"MIXCOMM_INTERFACE": "10.6.0.0/16"}, "fast0"),
            ({"MIXCOMM_INTERFACE": "^fast"}, INTERFACE),
            ({"MIXCOMM_INTERFACE": "fast0", "GLOO_SOCKET_IFNAME": INTERFACE}, INTERFACE),
        ]:
            assert pool.run(cables_taken, variables) == [[cable]] * 2
