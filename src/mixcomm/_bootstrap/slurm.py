"""Slurm's notation for steps, node lists and task counts."""

import re
from collections.abc import Iterator, Mapping

# From here up, step ids stand for the batch script, salloc's shell and the like (slurm.h).
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
# Below the ports that the kernel hands out, and below torch's default of 29500.
_PORTS = range(20000, 29000)
# Consecutive jobs get ports this far apart, which leaves room for the steps of each.
_PORTS_PER_JOB = 61

_NODE = r"(?:[^,\[\]]|\[\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*\])+"


def in_step(environ: Mapping[str, str]) -> bool:
    """Whether srun started us. A batch script has SLURM_PROCID as well, but is not a step."""
    step = environ.get("SLURM_STEP_ID", "")
    if step.isdecimal():
        return int(step) < _FIRST_SPECIAL_STEP
    return not step and ("SLURM_STEP_NUM_TASKS" in environ or "SLURM_STEP_NODELIST" in environ)


def step_port(environ: Mapping[str, str]) -> int:
    """A port that all tasks of this step agree on, and that steps beside it do not take."""
    job, step = (int(environ.get(name, 0)) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    return _PORTS[(job * _PORTS_PER_JOB + step) % len(_PORTS)]


def is_interactive(environ: Mapping[str, str]) -> bool:
    """Whether this step has a terminal, as in `srun --pty bash`."""
    return "SLURM_PTY_PORT" in environ


def step_nodes(environ: Mapping[str, str]) -> list[str]:
    """Not in the order of the tasks, if the step is heterogeneous or distributed arbitrarily."""
    for name in ("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"):
        if name in environ:
            try:
                return list(expand_nodes(environ[name]))
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
    return []


def node_index(environ: Mapping[str, str]) -> int | None:
    """This node's place in `step_nodes`, which SLURM_NODEID is not in a heterogeneous step."""
    nodes, here = step_nodes(environ), environ.get("SLURMD_NODENAME", "")
    return nodes.index(here) if here in nodes else None


def expand_nodes(nodes: str) -> Iterator[str]:
    """Yield the names in a list such as "gpu[08-10,12],rack[1-2]n[1-4]"."""
    if not re.fullmatch(f"{_NODE}(?:,{_NODE})*", nodes):
        raise ValueError(f"{nodes!r} is not a node list")
    for pattern in re.findall(_NODE, nodes):
        yield from _expand(pattern)


def _expand(pattern: str) -> Iterator[str]:
    prefix, bracket, rest = pattern.partition("[")
    if not bracket:
        yield pattern
        return
    spans, _, suffix = rest.partition("]")
    for span in spans.split(","):
        first, _, last = span.partition("-")
        numbers = range(int(first), int(last or first) + 1)
        if not numbers:
            raise ValueError(f"the range {span} runs backwards")
        for number in numbers:
            yield from (f"{prefix}{number:0{len(first)}}{tail}" for tail in _expand(suffix))


def tasks_on_this_node(environ: Mapping[str, str]) -> int | None:
    """Count its tasks' numbers, or else look this node up in a list such as "4(x2),3"."""
    if "SLURM_GTIDS" in environ:
        return len(environ["SLURM_GTIDS"].split(","))
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]
    node = environ.get("SLURM_NODEID", "")
    return counts[int(node)] if node.isdecimal() and int(node) < len(counts) else None
