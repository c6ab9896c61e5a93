"""Importing this makes `mixcomm._tools.bench` come from this checkout, whichever build is in use.

So another build's Python runs that build's runtime under the very same harness.
"""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

_SOURCES = Path(__file__).resolve().parents[1] / "src"


class _Finder:
    @staticmethod
    def find_spec(name: str, _path: object, _target: object = None, /) -> ModuleSpec | None:
        if not f"{name}.".startswith("mixcomm._tools.bench."):
            return None
        return PathFinder.find_spec(name, [str(_SOURCES.joinpath(*name.split(".")[:-1]))])


sys.meta_path.insert(0, _Finder)
