"""A finding, and what the checks share."""

from dataclasses import dataclass

from mixcomm._tools.doctor.facts import VariantTimes

MOST_OF_A_KIND = 3
# The codec that the docs say to start with: it changes no training loss that they measure.
SAFE_CODEC = "int8"

Evidence = dict[str, float | str]


@dataclass(frozen=True)
class Finding:
    kind: str
    ranks: list[int]
    """Those that it points at: none, if it is about the whole job."""
    summary: str
    evidence: Evidence
    advice: str = ""
    """Empty if the finding only rules something out."""


def prediction(timings: VariantTimes, variant: str) -> Evidence:
    return {
        "bytes": timings.bytes,
        "time_us": timings.time_us(timings.current),
        "predicted_time_us": timings.time_us(variant),
        "predicted_gain": timings.gain(variant),
    }
