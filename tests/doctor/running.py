"""Run the doctor, or a job for it to look at, on test hosts."""

import contextlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.bench.running import environment

DOCTOR = [sys.executable, "-m", "mixcomm", "doctor"]


@contextlib.contextmanager
def started_on(hosts, command, folder, torch=False, prelude="", **variables):
    """A rank on each of `hosts`, where None is this machine. They are killed on the way out."""
    shared = environment(folder, torch=torch, prelude=prelude)
    shared |= {"WORLD_SIZE": str(len(hosts))} | variables
    with contextlib.ExitStack() as stack:
        shared["MIXCOMM_STORE"] = stack.enter_context(tempfile.TemporaryDirectory())
        ranks = []
        for rank, host in enumerate(hosts):
            process = subprocess.Popen(
                host.command(command) if host else command,
                env=shared | {"RANK": str(rank)},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield ranks


def run_on(hosts, command, folder, **variables):
    """Returns what rank 0 printed."""
    with started_on(hosts, command, folder, **variables) as ranks:
        outputs = [rank.communicate(timeout=120)[0] for rank in ranks]
        assert not any(rank.returncode for rank in ranks), outputs
    return outputs[0]


def probe(hosts, folder, *flags, **variables):
    run_on(hosts, [*DOCTOR, "--json", folder / "doctor.json", *flags], folder, **variables)
    return Report(folder / "doctor.json")


def read(traces):
    output = traces.with_suffix(".json")
    subprocess.run([*DOCTOR, traces, "--json", output], check=True, capture_output=True, timeout=60)
    return Report(output)


class Report(dict):
    def __init__(self, path):
        super().__init__(json.loads(Path(path).read_text()))
        self.kinds = [finding["kind"] for finding in self["findings"]]

    def only(self, kind):
        assert self.kinds.count(kind) == 1, self
        return self["findings"][self.kinds.index(kind)]
