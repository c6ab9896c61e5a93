"""The job of test_schedulers.py. It reports through files in the folder that it is given."""

import hashlib
import json
import socket
import sys
import time
from pathlib import Path

import torch

from mixcomm.elastic import DataParallel

folder, steps, host = Path(sys.argv[1]), int(sys.argv[2]), socket.gethostname()
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
job = DataParallel(model, optimizer, min_size=1)
first_step = job.steps
while job.steps < steps:
    batch = torch.randn(4, 8)
    (model(batch) - batch.sum(1, keepdim=True)).square().mean().backward()
    job.step()
    (folder / f"{host} stepped among {job.size}").touch()
    # The job must last until the test has replaced a host, however long that takes.
    if not (folder / "hurry").exists():
        time.sleep(0.2)
weights = b"".join(weight.detach().numpy().tobytes() for weight in model.parameters())
result = {"first": first_step, "steps": job.steps, "weights": hashlib.sha256(weights).hexdigest()}
(folder / f"{host}.json").write_text(json.dumps(result))
