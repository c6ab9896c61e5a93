"""The kernels' values under Triton's interpreter."""

import tempfile
from unittest import mock

import torch

from tests.triton import checks


@checks.each_check
def test_interpreted(interpreter, check, args):
    interpreter.run(checks.run, check, "cpu", *args)


def sparse(count, dtype, device):
    with tempfile.NamedTemporaryFile() as file:
        file.truncate(count * dtype.itemsize)
        return torch.from_file(file.name, shared=True, size=count, dtype=dtype, device=device)


def run_last_programs(comm):
    from triton.runtime.interpreter import interpreter_builder

    from mixcomm.compress._triton.launch import Kernel

    launch = Kernel.__call__

    def launch_last(kernel, programs, *arguments):
        def set_index(*_):
            interpreter_builder.grid_idx = (programs - 1, 0, 0)

        with mock.patch.object(interpreter_builder, "set_grid_idx", set_index):
            launch(kernel, 1, *arguments)

    with mock.patch.object(Kernel, "__call__", launch_last):
        checks.run(comm, checks.offsets_have_64_bits, "cpu", sparse)


def test_offsets_have_64_bits(interpreter):
    interpreter.run(run_last_programs, on=[0])
