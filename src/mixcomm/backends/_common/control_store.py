"""A `torch.distributed` store that needs no host."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as c10d

from mixcomm import _core


class ControlStore(c10d.Store):
    """Lets a process group meet over the control mesh, where a wait ends if a rank dies."""

    def __init__(self, group: _core.Group, prefix: str) -> None:
        super().__init__()
        self._group = group
        self._prefix = prefix + "/"

    def set(self, key: str, value: Any) -> None:
        data = value.encode() if isinstance(value, str) else bytes(value)
        self._group.set_value(self._prefix + key, data)

    def get(self, key: str) -> bytes:
        return self._group.get_value(self._prefix + key, True) or b""

    def wait(self, keys: Sequence[str], *_timeout: Any) -> None:
        for key in keys:
            self.get(key)

    def check(self, keys: Sequence[str]) -> bool:
        return all(self._group.get_value(self._prefix + key, False) is not None for key in keys)
