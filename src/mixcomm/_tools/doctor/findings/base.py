"""A finding, and the wording of its numbers."""

from dataclasses import dataclass

from mixcomm._tools.doctor.facts import VariantTimes

MOST_OF_A_KIND = 3

Evidence = dict[str, float | str]


@dataclass(frozen=True)
class Finding:
    kind: str
    ranks: list[int]
    """Those that it points at: none, if it is about the whole job."""
    summary: str
    evidence: Evidence
    advice: str


def prediction(timings: VariantTimes, variant: str) -> Evidence:
    return {
        "bytes": timings.bytes,
        "time_us": timings.time_us(timings.current),
        "predicted_time_us": timings.time_us(variant),
        "predicted_gain": timings.gain(variant),
    }


def duration(us: float) -> str:
    if us < 999.5:
        return f"{us:.3g} us"
    return f"{us / 1e3:.3g} ms" if us < 999_500 else f"{us / 1e6:,.1f} s"


def rate(gigabytes_per_second: float) -> str:
    """In bits, as networks are sold."""
    gigabits = 8 * gigabytes_per_second
    return f"{gigabits:,.1f} Gbit/s" if gigabits >= 0.9995 else f"{gigabits * 1e3:.3g} Mbit/s"
