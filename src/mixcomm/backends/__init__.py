"""The libraries that move data, and whether this process has them."""

from dataclasses import dataclass

from mixcomm import _core

NAMES = ("native",)


@dataclass(frozen=True)
class Availability:
    name: str
    available: bool
    detail: str
    """What it is where it is available, and else how to get it."""


def survey() -> list[Availability]:
    return [Availability("native", True, f"shared memory, {_core.kernel_level()} kernels")]


def check_name(name: object) -> None:
    if name != "auto" and name not in NAMES:
        raise ValueError(f"backend={name!r} is not one of auto, {', '.join(NAMES)}")
