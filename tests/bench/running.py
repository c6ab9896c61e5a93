"""Run `mixcomm bench` as a user would."""

import json
import os
import signal
import subprocess
import sys
import textwrap

from mixcomm._bootstrap.environment import without_launchers

COMMAND = [sys.executable, "-m", "mixcomm", "bench"]
QUICK = ["-n", "3", "-w", "1"]


def environment(folder, *, torch=False, prelude=""):
    """Every Python started in it runs `prelude` first. Without torch, ranks start much sooner."""
    hidden = [] if torch else ["torch", "ml_dtypes"]
    site = folder / "site"
    site.mkdir(exist_ok=True)
    (site / "sitecustomize.py").write_text(
        f"import sys\nsys.modules.update(dict.fromkeys({hidden}))\n{textwrap.dedent(prelude)}"
    )
    inherited = without_launchers(os.environ)
    path = os.pathsep.join(filter(None, [str(site), inherited.get("PYTHONPATH")]))
    dropped = ("MIXCOMM_", "FORCE_COLOR", "TTY_")
    return {k: v for k, v in inherited.items() if not k.startswith(dropped)} | {"PYTHONPATH": path}


def bench(folder, *flags, launcher=COMMAND, status=0, **setup):
    """The finished process, with what it wrote to --json as `.document` and `.results`."""
    output = folder / "results.json"
    with subprocess.Popen(
        [*launcher, "--json", str(output), *map(str, flags)],
        env=environment(folder, **setup),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            streams = process.communicate(timeout=90)
        finally:
            process.send_signal(signal.SIGTERM)
    done = subprocess.CompletedProcess(process.args, process.returncode, *streams)
    assert done.returncode == status, done.stdout + done.stderr
    done.document = json.loads(output.read_text()) if output.exists() else None
    done.results = done.document["results"] if done.document else []
    return done
