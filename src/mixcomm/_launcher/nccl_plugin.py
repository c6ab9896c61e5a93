"""Where the NCCL network plugin is, and the variables that make NCCL use it."""

from pathlib import Path

from mixcomm import _core

_LIBRARY = "libnccl-net-mixcomm.so"
_NAME = "mixcomm"  # As in csrc/nccl_plugin/exports.cpp.
_LONGEST_PATH = 254  # NCCL passes over a longer one.


def library_path() -> Path:
    # An editable install keeps what it has built apart from the sources.
    path = Path(_core.__file__).absolute().with_name(_LIBRARY)
    if not path.is_file():
        raise FileNotFoundError(f"the NCCL plugin is missing: reinstall mixcomm to get {path}")
    if "," in str(path) or len(bytes(path)) > _LONGEST_PATH:
        raise ValueError(
            f"NCCL cannot load a plugin whose path has a comma or over {_LONGEST_PATH} bytes: "
            f"install mixcomm elsewhere, or name a link to {path} in NCCL_NET_PLUGIN"
        )
    return path


def variables() -> dict[str, str]:
    """Without `NCCL_NET`, a plugin that fails to load would give way to NCCL's own in silence."""
    return {"NCCL_NET_PLUGIN": str(library_path()), "NCCL_NET": _NAME}
