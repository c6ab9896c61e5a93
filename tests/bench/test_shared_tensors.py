"""`--shared-tensors`: only the candidates that say so get tensors from `comm.empty`."""

import csv

import pytest

from mixcomm._tools.bench.adapters import AdapterSpec
from mixcomm._tools.bench.operations import OPERATIONS
from tests.bench.running import QUICK, bench
from tests.bench.test_arguments import config

LABELS_ARE_TRUE = """
import numpy as np
from mixcomm._tools.bench.adapters.base import LibraryAdapter
from mixcomm.communicator import Communicator

made, empty, bind = [], Communicator.empty, LibraryAdapter.bind

def recording_empty(comm, shape, dtype):
    made.append((comm, empty(comm, shape, dtype)))
    return made[-1][1]

def checking_bind(adapter, case, slot):
    for buffer in slot if case.dtype.name == "float32" else []:  # The rest is bookkeeping.
        if buffer is not None:
            makers = [comm for comm, array in made if np.shares_memory(array, buffer)]
            assert makers == ([adapter._comm] if "@shared" in adapter.label else [])
    return bind(adapter, case, slot)

Communicator.empty, LibraryAdapter.bind = recording_empty, checking_bind
"""


def test_every_operation_runs_on_both_kinds_and_mpi_on_ordinary_ones(tmp_path):
    done = bench(
        tmp_path,
        *("--shared-tensors", "--dist", "mixcomm,mpi4py", "--backend", "native", *QUICK),
        *("-e", "64K", "-f", 4096, "--reuse-buffers", "--csv", tmp_path / "results.csv"),
        prelude=LABELS_ARE_TRUE,
    )

    assert "all checked and right" in done.stdout
    assert "on NumPy arrays from comm.empty" in done.stdout
    assert done.document["version"] == 2
    assert {(each["op"], each["dist"], each["shared_tensors"]) for each in done.results} == {
        (op, *kind)
        for op in OPERATIONS
        for kind in [("mixcomm", False), ("mpi4py", False), ("mixcomm", True)]
    }
    shared = [each["shared_tensors"] for each in done.results]
    assert done.stdout.count("mixcomm/native@shared") == 1 + sum(shared)
    with (tmp_path / "results.csv").open() as file:
        assert [row["shared_tensors"] for row in csv.DictReader(file)] == list(map(str, shared))


def test_each_backend_of_mixcomm_is_listed_once_more():
    assert config("--shared-tensors --dist mixcomm,torch --backend native,gloo").choices[3:] == [
        AdapterSpec("mixcomm", "native", shared_tensors=True),
        AdapterSpec("mixcomm", "gloo", shared_tensors=True),
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--dist torch,mpi4py", "add mixcomm to --dist"),
        ("--device cuda", "cannot be on cuda"),
        ("--compress int8", "either --shared-tensors or --compress"),
    ],
)
def test_what_has_no_shared_tensors_is_refused(line, message):
    with pytest.raises(ValueError, match=message):
        config(f"--shared-tensors {line}")
