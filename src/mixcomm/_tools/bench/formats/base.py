"""What the formats share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rich.console import Console
from rich.text import Text

from mixcomm._tools.bench.results import Outcome, Result, Skipped, label
from mixcomm._tools.bench.sizes import format_size
from mixcomm._tools.bench.transports import describe_transport


@dataclass(frozen=True)
class Style:
    format: str = "table"
    unit: str = "GBps"
    raw: bool = False

    def bandwidth(self, gigabytes_per_second: float) -> float:
        return gigabytes_per_second * (8 if self.unit == "Gbps" else 1)


class Printer(ABC):
    """Is given `start`, then `show` for each case, then `finish`, even if the run broke off."""

    def __init__(self, console: Console, style: Style, meta: dict[str, Any]) -> None:
        self._console, self._style, self._meta = console, style, meta
        self._explained: set[tuple[object, ...]] = set()

    def start(self) -> None:
        for note in self._meta["notes"]:
            self._remark(note)

    def note(self, text: str) -> None:
        """Add to the run's notes after `start`."""
        self._meta["notes"].append(text)
        self._remark(text)

    @abstractmethod
    def show(self, outcomes: Sequence[Outcome]) -> None: ...

    @abstractmethod
    def finish(self) -> None: ...

    @abstractmethod
    def _remark(self, text: str) -> None:
        """Say something in a way that no script takes for a row."""

    def _line(self, text: str = "", style: str = "") -> None:
        self._console.print(Text(text, style), soft_wrap=True)

    def _explain(self, skipped: Skipped) -> None:
        """Give a reason once, and not again for every size."""
        key = (skipped.label, describe(skipped), skipped.reason)
        if key not in self._explained:
            self._explained.add(key)
            size = f" from {format_size(skipped.bytes)} on" if skipped.dtype else ""
            self._remark(f"skipped {skipped.label}, {describe(skipped)}{size}: {skipped.reason}")


class BlockPrinter(Printer):
    """For layouts that know only one library: holds an operation back, then prints it for each."""

    def __init__(self, console: Console, style: Style, meta: dict[str, Any]) -> None:
        super().__init__(console, style, meta)
        self._op = ""
        self._held: dict[str, list[Result]] = {}

    def start(self) -> None:
        for adapter in self._meta["contenders"]:
            for path in paths_of(adapter):
                self._remark(f"{label_of(adapter)}: {path}")
        super().start()

    def show(self, outcomes: Sequence[Outcome]) -> None:
        for outcome in outcomes:
            if outcome.op != self._op:
                self.finish()
                self._op = outcome.op
            if isinstance(outcome, Result):
                self._held.setdefault(outcome.label, []).append(outcome)
            else:
                self._explain(outcome)

    def finish(self) -> None:
        held, self._held = self._held, {}
        for results in held.values():
            self._block(results)

    @abstractmethod
    def _block(self, results: list[Result]) -> None:
        """Print one adapter's results for one operation."""


def label_of(adapter: dict[str, Any]) -> str:
    """Of an entry in `meta["contenders"]`."""
    options = adapter.get("tcp_streams"), adapter.get("codec"), bool(adapter.get("shared_tensors"))
    return label(adapter["dist"], adapter["backend"], *options)


def paths_of(adapter: dict[str, Any]) -> list[str]:
    """What the calls of an entry in `meta["contenders"]` travel over."""
    transports = adapter.get("transports", {}).items()
    paths = [f"{name}: {describe_transport(transport)}" for name, transport in transports]
    return [*paths, *filter(None, [adapter.get("remark")])]


def describe(outcome: Outcome) -> str:
    """The call without its size: "reduce float32 sum root 0"."""
    root = None if outcome.root is None else f"root {outcome.root}"
    words = (outcome.op, outcome.dtype, outcome.reduction, root, outcome.async_op and "async")
    return " ".join(word for word in words if word)
