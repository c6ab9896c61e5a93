"""Turns a file into a `Report`, by what it holds and whatever its name."""

import codecs
import json
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from mixcomm._tools.report.model import Report
from mixcomm._tools.report.normalize import normalize
from mixcomm._tools.report.readers import logs, nccl_json, own_csv, own_files
from mixcomm._tools.report.readers.fields import Fields
from mixcomm._tools.report.text import plain

MAX_BYTES = 64 << 20
STANDARD_INPUT = Path("-")

_EXPECTED = (
    "expected the output of nccl-tests (text or JSON), ds_bench, the OSU or Intel MPI benchmarks, "
    "DeepSpeed's comms logger or mixcomm bench, or the JSON of mixcomm doctor"
)
_ARCHIVES = (b"\x1f\x8b", b"PK\x03\x04", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_OBJECT = re.compile(r'\s*(?=\{\s*")')
_PASTED_OBJECT = re.compile(r'^\{(?=\s*")', re.MULTILINE)
_QUOTE_MARKS = re.compile(r"^[> \t\xa0]+", re.MULTILINE)


def read_files(paths: Sequence[Path], op: str | None = None, ranks: int | None = None) -> Report:
    """`op` and `ranks` stand in where a file does not say. Raises `ValueError`, naming the file."""
    report = Report()
    for path, name in zip(paths, _names(paths), strict=True):
        try:
            report.extend(read_text(_load(path), name, op, ranks))
        except ValueError as error:
            raise ValueError(f"{plain(str(path))}: {error}") from None
        except OSError as error:
            raise ValueError(f"cannot read {plain(str(path))}: {error.strerror}") from None
    taken: Counter[str] = Counter()
    for run in report.runs:
        taken[run.name] += 1
        if taken[run.name] > 1:
            run.name += f" ({taken[run.name]})"
    return report


def read_text(text: str, name: str, op: str | None = None, ranks: int | None = None) -> Report:
    report = _read(text, name, op)
    for number, run in enumerate(report.runs, 1):
        run.file = run.file or name
        run.name = run.name or (f"{name} #{number}" if len(report.runs) > 1 else name)
        normalize(run, op, ranks)
    return report


def _read(text: str, name: str, op: str | None) -> Report:
    if _OBJECT.match(text):
        return _read_json(text, name)
    if runs := own_csv.read(text):
        return Report(runs)
    runs, why_not = logs.read(text, op)
    if runs:
        return Report(runs)
    unquoted = _QUOTE_MARKS.sub("", text)
    if pasted := _PASTED_OBJECT.search(unquoted):
        return _read_json(unquoted[pasted.start() :], name)
    raise ValueError(f"no results{f' ({why_not})' if why_not else ''}; {_EXPECTED}")


def _read_json(text: str, name: str) -> Report:
    report = Report()
    for document in _documents(text):
        if "format" in document:
            report.extend(own_files.read_json(document, name))
        elif "results" in document and ("config" in document or "args" in document):
            report.runs.append(nccl_json.read(document))
        else:
            raise ValueError(f"no results in this JSON; {_EXPECTED}")
    return report


def _documents(text: str) -> Iterator[Fields]:
    decoder, position = json.JSONDecoder(strict=False), 0
    while start := _OBJECT.match(text, position):
        try:
            document, position = decoder.raw_decode(text, start.end())
        except json.JSONDecodeError as error:
            raise ValueError(f"the JSON is damaged or cut short: {error}; {_EXPECTED}") from None
        except RecursionError:
            raise ValueError(f"the JSON is nested too deeply; {_EXPECTED}") from None
        yield Fields(document)


def _load(path: Path) -> str:
    with (
        open(sys.stdin.fileno(), "rb", closefd=False)
        if path == STANDARD_INPUT
        else path.open("rb") as file
    ):
        too_large = os.fstat(file.fileno()).st_size > MAX_BYTES  # A pipe has no size.
        if too_large or len(data := file.read(MAX_BYTES + 1)) > MAX_BYTES:
            raise ValueError(
                f"larger than the limit of {MAX_BYTES >> 20} MiB; split it, or drop lines that "
                "hold no results, as with grep -v 'NCCL INFO [CTR]'"
            )
    if data.startswith(_ARCHIVES):
        raise ValueError("this file is compressed; unpack it, or pipe it to `mixcomm report -`")
    return data.decode(_encoding(data), errors="replace")


def _encoding(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # As PowerShell's > writes.
        return "utf-16"
    for zeros, encoding in ((data[1:32:2], "utf-16-le"), (data[0:32:2], "utf-16-be")):
        if zeros == bytes(16) and any(data[:32]):
            return encoding
    return "utf-8-sig"


def _names(paths: Sequence[Path]) -> list[str]:
    """Each file's name, with its directory where that tells files apart."""
    uses = Counter(path.name for path in paths)
    return [
        "stdin"
        if path == STANDARD_INPUT
        else plain(str(path) if uses[path.name] > 1 else path.name)
        for path in paths
    ]
