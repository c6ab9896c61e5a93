"""The settings of a job: keyword arguments of `init` first, then `MIXCOMM_*` variables."""

import difflib
import math
import os
import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

_PREFIX = "MIXCOMM_"

# As fast as one on a link that one fills, and enough for a link that caps each flow at an eighth.
DEFAULT_TCP_STREAMS = 8
MOST_TCP_STREAMS = 64
REPLACEABLE = ("gloo", "nccl", "mpi")
SWITCH_CODECS = ("int8", "int4", "bf16", "fp16")
SWITCH_WEIGHT_CODECS = ("int8", "bf16", "fp16")
_OFF = ("none", "off", "0", "false", "no")


@dataclass(frozen=True)
class Compression:
    """The codecs that `MIXCOMM_COMPRESS` names."""

    gradients: str
    weights: str | None = None

    def __str__(self) -> str:
        return f"{self.gradients},weights={self.weights}" if self.weights else self.gradients


@dataclass(frozen=True)
class Settings:
    backend: str = "auto"
    timeout: float = 600.0
    heartbeat_timeout: float = 30.0
    """The time within which `shrink`, or an elastic job, shuts out a silent rank."""
    tcp_streams: int | None = None
    interface: str | None = None
    tuning: str | None = None
    log: bool = False
    trace: str | None = None
    check: bool = False
    store: str | None = None
    secret: str | None = field(default=None, repr=False)
    join: tuple[tuple[str, int], ...] = ()
    """Where members of the elastic job that this process is to join listen."""
    replace: tuple[str, ...] = ()
    """torch's backends whose groups are mixcomm's. It takes effect when torch is imported."""
    compress: Compression | None = None
    """For every DDP or FSDP2 model on a group of mixcomm's."""
    # These have no variable: the launcher, or the program, knows them.
    rank: int | None = None
    size: int | None = None
    backends: tuple[str, ...] = ()
    device: int | None = None
    """The index of this rank's GPU."""
    summarize: bool = False
    """Whether the log is printed at the end, as it is if the variable has turned it on."""
    without_mpi: bool = False
    """For a communicator that goes on when ranks are lost, which MPI does not."""


def _seconds(value: Any) -> float:
    try:
        seconds = value.total_seconds() if isinstance(value, timedelta) else float(value)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise ValueError("expected a positive number of seconds")
    return seconds


def gpu_index(device: Any) -> int | None:
    """Read `init`'s `device`: an index, "cuda:1", "cpu", or a `torch.device`."""
    if device is None or str(device) == "cpu":
        return None
    if not (match := re.fullmatch(r"(?:cuda:)?([0-9]+)", str(device))):
        raise ValueError(f"device={device!r}: expected a GPU's index, 'cuda:INDEX' or 'cpu'")
    return int(match[1])


def stream_count(value: Any) -> int:
    if not str(value).strip().isdecimal() or not 1 <= int(value) <= MOST_TCP_STREAMS:
        raise ValueError(f"expected a whole number from 1 to {MOST_TCP_STREAMS}")
    return int(value)


def replaced_backends(value: str) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(re.findall(r"[^\s,;]+", value.lower())))
    if not names or not set(names) <= set(REPLACEABLE):
        raise ValueError(f"expected one or more of {', '.join(REPLACEABLE)}")
    return names


def _endpoints(value: str) -> tuple[tuple[str, int], ...]:
    words = re.findall(r"[^\s,;]+", _text(value))
    found = [re.fullmatch(r"\[?([^][]+?)]?:([0-9]{1,5})", word) for word in words]
    endpoints = tuple((each[1], int(each[2])) for each in found if each and int(each[2]) < 2**16)
    if not words or len(endpoints) < len(words):
        raise ValueError("expected HOST:PORT, or several with commas between them")
    return endpoints


def _compression(value: str) -> Compression | None:
    words = re.findall(r"[^\s,;]+", re.sub(r"\s*=\s*", "=", value.lower()))
    codecs = [word for word in words if not word.startswith("weights=")]
    weights = [word.removeprefix("weights=") for word in words if word not in codecs]
    if len(words) <= 1 and set(words) <= set(_OFF):
        return None
    if codecs == ["1bit"]:
        raise ValueError(
            "1bit needs error feedback, which a checkpoint would have to hold: use int8 or int4, "
            "or train with mixcomm.optim.OneBitAdam"
        )
    if len(codecs) != 1 or codecs[0] not in SWITCH_CODECS or len(weights) > 1:
        raise ValueError(
            f"expected one of {', '.join(SWITCH_CODECS)} or off, "
            "and for FSDP2's weights perhaps a second codec, as in int4,weights=int8"
        )
    if not weights or weights[0] in _OFF:
        return Compression(codecs[0])
    if weights[0] not in SWITCH_WEIGHT_CODECS:
        raise ValueError(
            f"weights take one of {', '.join(SWITCH_WEIGHT_CODECS)}: "
            "with fewer bits, the model would compute with weights far from its own"
        )
    return Compression(codecs[0], weights[0])


def _switch(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("expected 1 or 0")
    return word in ("1", "true", "yes", "on")


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError("expected a string")
    return value


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "backend": _text,
    "timeout": _seconds,
    "heartbeat_timeout": _seconds,
    "tcp_streams": stream_count,
    "interface": _text,
    "tuning": os.fsdecode,
    "log": _switch,
    "trace": os.fsdecode,
    "check": _switch,
    "store": os.fspath,
    "secret": _text,
    "join": _endpoints,
    "replace": replaced_backends,
    "compress": _compression,
}
VARIABLES = tuple(_PREFIX + name.upper() for name in _PARSERS)


def load_settings(environ: Mapping[str, str] = os.environ, **given: Any) -> Settings:
    """Combine `given`, where None means unset, with the variables in `environ`."""
    _warn_of_unknown_variables(environ)
    values = {name: value for name, value in given.items() if value is not None}
    if (names := values.get("backends")) is not None:
        values["backends"] = (names,) if isinstance(names, str) else tuple(names)
    values["device"] = gpu_index(values.get("device"))
    for (name, parse), variable in zip(_PARSERS.items(), VARIABLES, strict=True):
        if name in values:
            source, value = name, values[name]
        elif environ.get(variable):
            source, value = variable, environ[variable]
        else:
            continue
        try:
            values[name] = parse(value)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{source}={value!r}: {error}") from None
    values["summarize"] = given.get("log") is None and values.get("log", False)
    return Settings(**values)


def _warn_of_unknown_variables(environ: Mapping[str, str]) -> None:
    known = [variable.removeprefix(_PREFIX) for variable in VARIABLES]
    for variable in environ:
        if variable.startswith(_PREFIX) and variable not in VARIABLES:
            name = variable.removeprefix(_PREFIX).upper()
            (nearest,) = difflib.get_close_matches(name, known, n=1, cutoff=0)
            warnings.warn(
                f"{variable} is not a mixcomm setting; the nearest is {_PREFIX}{nearest}",
                stacklevel=4,
            )
