"""Where Triton is installed, but is not needed or cannot work."""

import sys
import warnings
from unittest import mock

import pytest
import torch

from mixcomm.compress import CompressedAllReduce, _triton
from mixcomm.compress._codecs import CODECS
from mixcomm.compress._on_gpu import coder_for
from mixcomm.compress._torch_coder import TorchCoder
from mixcomm.optim._passes import Passes
from mixcomm.optim._variance import _gpu_passes
from tests.optim.training import new_optimizer, new_params, train

CPU = torch.device("cpu")


def work_on_the_cpu_and_then_fail(comm):
    CompressedAllReduce(comm, "int8")(torch.ones(300))
    assert "triton" not in sys.modules
    # torch's own optimizers import Triton where it is installed.
    train(new_optimizer("OneBitAdam", params := new_params(), comm), params, comm, [1])
    assert "mixcomm.compress._triton.launch" not in sys.modules

    with pytest.warns(UserWarning, match="slower torch operations. RuntimeError: 0 active") as seen:
        kinds = [type(coder_for(codec, CPU)) for codec in CODECS.values()], _gpu_passes(comm, CPU)
    assert kinds == ([TorchCoder] * len(CODECS), Passes)
    assert len(seen) == 1


def test_cpu_jobs_leave_triton_alone_and_a_failure_warns_once(compiler):
    compiler.run(work_on_the_cpu_and_then_fail)


def meet_an_old_gpu(_):
    with (
        mock.patch("torch.cuda.get_device_capability", return_value=(6, 1)),
        mock.patch("torch.version.hip", None),
        pytest.warns(UserWarning, match=r"on cuda:5, .* capability is \(6, 1\)"),
    ):
        assert _triton.if_it_works(pytest.fail, torch.device("cuda", 5)) is None


def test_an_old_gpu_is_not_tried(interpreter):
    interpreter.run(meet_an_old_gpu)


def lack_triton_on_one_rank(comm):
    assert _gpu_passes(comm, CPU) is not Passes
    with (
        mock.patch.dict(sys.modules, {"triton": None} if comm.rank else {}),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("error")
        assert _gpu_passes(comm, CPU) is Passes


def test_all_ranks_step_in_torch_operations_if_one_has_no_triton(interpreter):
    interpreter.run(lack_triton_on_one_rank)
