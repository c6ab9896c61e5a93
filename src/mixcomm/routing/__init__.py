"""Which backend `auto` gives a call."""

from mixcomm.routing.router import Router
from mixcomm.routing.table import Layout, Range, Table

__all__ = ["Layout", "Range", "Router", "Table"]
