"""torch's private names stand in one file, and any of them may go."""

import re
import sys
from pathlib import Path

import pytest
import torch

from mixcomm import _torch_private as private
from tests.torch_front.worlds import IS_A_BACKEND, run

PACKAGE = Path(private.__file__).parent


def test_no_other_file_imports_one():
    """ruff looks after attributes."""
    pattern = re.compile(r"^ *(from|import) torch\b.*(\b_[a-zA-Z]|distributed_c10d)", re.MULTILINE)
    assert [path.name for path in PACKAGE.rglob("*.py") if pattern.search(path.read_text())] == []


def test_this_torch_has_them_all():
    too_new = set() if IS_A_BACKEND else {"finish_shrinking"}
    assert private.has(*(private._OBJECTS.keys() - too_new))


def test_a_missing_attribute_is_named():
    options = torch.distributed.BarrierOptions()
    message = r"no BarrierOptions\._threads, which mixcomm needs for the backend gloo"
    with pytest.raises(RuntimeError, match=message):
        private.get(options, "threads")
    with pytest.raises(RuntimeError, match=message):
        private.put(options, threads=1)


WITHOUT_ANY = """
import sys, warnings
from mixcomm import _torch_private as private

for name, (path, feature) in private._OBJECTS.items():
    if (name == "Backend") == (sys.argv[1] == "Backend"):
        private._OBJECTS[name] = path + "_gone", feature
warnings.showwarning = lambda message, *_: print(message)

import torch, torch.distributed as dist
import mixcomm.compress, mixcomm.dist, mixcomm.optim, mixcomm.torch

dist.init_process_group("mixcomm", store=dist.HashStore(), rank=0, world_size=1)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
model(torch.ones(1)).backward()
mixcomm.dist.all_reduce(model.module.bias.grad)
print(model.module.bias.grad.item())
"""


def test_without_any_of_them_training_goes_on():
    output = run(sys.executable, "-c", WITHOUT_ANY, "all", MIXCOMM_REPLACE="gloo").stdout
    for feature in ("MIXCOMM_REPLACE", "the profiler", "torch.compile", "DDP's backward"):
        assert re.search(rf"torch \S+ has no \S+_gone, which mixcomm needs for .*{feature}", output)
    assert output.endswith("\n1.0\n")


def test_without_the_class_of_backends_the_group_is_as_on_older_versions():
    output = run(sys.executable, "-c", WITHOUT_ANY, "Backend").stdout
    assert ("has no torch._C._distributed_c10d.Backend" in output) == IS_A_BACKEND
    assert output.endswith("1.0\n")
