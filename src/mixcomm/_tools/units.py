"""Figures as people read them: a few digits, and never an exponent."""

import numpy as np


def significant(value: float, digits: int = 3) -> str:
    """Such as "303,910", "12.5" or "0.00421". What is too small to matter reads as 0."""
    if abs(value) >= 10**digits - 0.5:
        return f"{value:,.0f}"
    return np.format_float_positional(round(value, 6), digits, fractional=False, trim="-")


def duration(time_us: float, digits: int = 3) -> str:
    for scale, unit in ((3.6e9, "h"), (1e6, "s"), (1e3, "ms")):
        if time_us >= scale * (1 - 0.5 / 10**digits):
            return f"{significant(time_us / scale, digits)} {unit}"
    return f"{significant(time_us, digits)} µs"


def rate(gigabytes_per_second: float) -> str:
    """In bits, as networks are sold."""
    gigabits = 8 * gigabytes_per_second
    if gigabits >= 0.9995:
        return f"{gigabits:,.1f} Gbit/s"
    return f"{significant(gigabits * 1e3)} Mbit/s"
