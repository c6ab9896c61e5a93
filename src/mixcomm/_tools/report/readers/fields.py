"""Typed access to JSON that anyone may have written."""

import math
from collections.abc import Iterator
from typing import Any

from mixcomm._tools.report.model import LARGEST
from mixcomm._tools.report.text import plain

SHORTEST_TIME_US = 1e-6


def known_times(**times: float | None) -> dict[str, float]:
    return {name: t for name, t in times.items() if t and SHORTEST_TIME_US <= t < LARGEST}


class Fields:
    """A JSON object. What is absent is None or empty; a wrong type is an error that says where."""

    def __init__(self, values: Any, where: str = "") -> None:
        if not isinstance(values, dict):
            raise ValueError(f"{where.rstrip('.')} should be an object")
        self.values: dict[str, Any] = values
        self._where = where

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def refuse(self, key: str, wanted: str) -> ValueError:
        found = plain(repr(self.values.get(key)), 40)
        return ValueError(f"{self._where}{plain(key)} should be {wanted}, not {found}")

    def text(self, key: str, limit: int = 200) -> str | None:
        value = self._typed(key, str, "text")
        return (value and plain(value, limit)) or None

    def flag(self, key: str) -> bool | None:
        value = self.values.get(key)
        if isinstance(value, str):  # As in CSV, and in nccl-tests' JSON.
            value = {"true": True, "false": False}.get(value.lower(), value)
        if value is not None and not isinstance(value, bool):
            raise self.refuse(key, "true or false")
        return value

    def number(self, key: str, least: float = 0) -> float | None:
        if key not in self:
            return None
        try:
            number = float(self.values[key])
        except (TypeError, ValueError, OverflowError):
            raise self.refuse(key, "a number") from None
        if not math.isfinite(number):
            return None
        if isinstance(self.values[key], bool) or not least <= number < LARGEST:
            raise self.refuse(key, f"a number from {least:g} up, of at most 19 digits")
        return number

    def integer(self, key: str, least: int = 0) -> int | None:
        number = self.number(key, least)
        if number is not None and not number.is_integer():
            raise self.refuse(key, "a whole number")
        if type(self.values.get(key)) is int:  # A float would round it.
            return int(self.values[key])
        return None if number is None else int(number)

    def child(self, key: str) -> "Fields":
        return Fields(self.values[key] if key in self else {}, f"{self._where}{key}.")

    def children(self, key: str) -> Iterator["Fields"]:
        for index, item in enumerate(self._typed(key, list, "a list") or ()):
            yield Fields(item, f"{self._where}{key}[{index}].")

    def texts(self, key: str, limit: int = 200) -> list[str]:
        items = self._typed(key, list, "a list") or ()
        if not all(isinstance(item, str) for item in items):
            raise self.refuse(key, "a list of texts")
        return [plain(item, limit) for item in items]

    def integers(self, key: str) -> list[int]:
        items = self._typed(key, list, "a list") or []
        if not all(type(item) is int and 0 <= item < LARGEST for item in items):
            raise self.refuse(key, "a list of whole numbers")
        return items

    def _typed(self, key: str, kind: type, wanted: str) -> Any:
        if key in self and not isinstance(self.values[key], kind):
            raise self.refuse(key, wanted)
        return self.values.get(key)
