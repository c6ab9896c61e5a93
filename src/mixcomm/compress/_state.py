"""What stored states have in common."""

import sys
from collections.abc import Mapping

from mixcomm.compress._coder import AnyArray, on_host


def check_format(state: object, name: str, version: int, keys: tuple[str, ...]) -> None:
    if not isinstance(state, Mapping) or state.get("format") != name:
        raise ValueError(f'this is not a state of the format "{name}"')
    found = state.get("version")
    if not isinstance(found, int) or not 1 <= found <= version:
        raise ValueError(
            f"the state has version {found!r}, and this mixcomm reads up to {version}: upgrade it"
        )
    if missing := [key for key in keys if key not in state]:
        raise ValueError(f"the state is damaged: it has no {', '.join(missing)}")


def stored(errors: AnyArray) -> AnyArray:
    """A copy for a state. `torch.load(weights_only=True)` takes tensors, but no NumPy arrays."""
    copy = on_host(errors).copy()
    torch = sys.modules.get("torch")
    return copy if torch is None else torch.from_numpy(copy)
