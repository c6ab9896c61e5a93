"""The real NCCL loads the plugin and sends a torch script's traffic through it."""

import os
import re
import subprocess
import sys

import pytest

# NCCL has a CUDA runtime of its own, so no stand-in can serve.
pytestmark = pytest.mark.usefixtures("real_gpu")

SCRIPT = """
import os
import torch
import torch.distributed as dist

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
torch.cuda.set_device(device)
dist.init_process_group("nccl", device_id=device)
rank, size = dist.get_rank(), dist.get_world_size()

# From one element, for NCCL's low-latency protocols, to 64 MiB.
for count in (1, 1000, 100_003, 1 << 24):
    inputs = [torch.arange(count, dtype=torch.int32, device=device) + r for r in range(size)]
    total = inputs[rank].clone()
    dist.all_reduce(total)
    assert torch.equal(total, sum(inputs)), count

    gathered = total.new_empty(size * count)
    dist.all_gather_into_tensor(gathered, inputs[rank])
    assert torch.equal(gathered, torch.cat(inputs)), count

    dist.all_to_all_single(gathered, torch.cat(inputs) + 10 * rank)
    assert torch.equal(gathered, torch.cat([inputs[rank] + 10 * r for r in range(size)])), count

torch.cuda.synchronize()
dist.destroy_process_group()
"""
# NCCL takes ranks with different ids for different hosts, and then lets them share a GPU.
AS_SEPARATE_HOSTS = """
import os, runpy, sys
os.environ["NCCL_HOSTID"] = "host" + os.environ["RANK"]
runpy.run_path(sys.argv[1], run_name="__main__")
"""


def logs_of_job(folder, ranks):
    (folder / "script.py").write_text(SCRIPT)
    (folder / "as_hosts.py").write_text(AS_SEPARATE_HOSTS)
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("MIXCOMM_", "NCCL_"))}
    variables = {
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_DEBUG": "INFO",
        "NCCL_DEBUG_FILE": str(folder / "%p.log"),
        "MIXCOMM_TCP_STREAMS": "4",
    }
    launcher = [sys.executable, "-m", "mixcomm", "run", "-np", str(ranks), "--nccl-plugin"]
    done = subprocess.run(
        [*launcher, folder / "as_hosts.py", folder / "script.py"],
        env=inherited | variables,
        capture_output=True,
        text=True,
        timeout=100,
    )
    logs = [path.read_text() for path in folder.glob("*.log")]
    assert done.returncode == 0, "\n".join([done.stderr, *(log[-3000:] for log in logs)])
    assert len(logs) == ranks
    for log in logs:
        assert "NET/mixcomm: loaded, with 4 TCP streams" in log
        assert "Using network mixcomm" in log
    return logs


def test_two_ranks_use_every_stream(tmp_path):
    line = r"NET/mixcomm: stream \d sent (\d+) bytes and received (\d+)"
    first, second = (re.findall(line, log)[-4:] for log in logs_of_job(tmp_path, 2))
    assert first == [(sent, received) for received, sent in second]
    assert [int(sent) > 0 and int(received) > 0 for sent, received in first] == [True] * 4
    assert sum(int(sent) for sent, _ in first) >= 3 * (64 << 20)


def test_one_rank_is_told_that_the_plugin_changed_nothing(tmp_path):
    (log,) = logs_of_job(tmp_path, 1)
    assert "NET/mixcomm: no traffic crossed a network" in log
