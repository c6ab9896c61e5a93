"""Which backend `auto` gives a call."""

from mixcomm._runtime.routing.router import Router
from mixcomm._runtime.routing.table import Layout, Range, Table

__all__ = ["Layout", "Range", "Router", "Table"]
