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
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    run = InterpretedFunction.run

    def run_last(function, *args, grid, **options):
        def set_index(*_):
            interpreter_builder.grid_idx = (grid[0] - 1, 0, 0)

        with mock.patch.object(interpreter_builder, "set_grid_idx", set_index):
            run(function, *args, grid=(1,), **options)

    with mock.patch.object(InterpretedFunction, "run", run_last):
        checks.run(comm, checks.offsets_have_64_bits, "cpu", sparse)


def test_offsets_have_64_bits(interpreter):
    interpreter.run(run_last_programs, on=[0])
