"""Which of a model's tensors the codecs take."""

from collections.abc import Iterable

from torch import Tensor

from mixcomm.compress._coder import HOST_DTYPES


def is_compressible(x: Tensor) -> bool:
    return str(x.dtype).removeprefix("torch.") in HOST_DTYPES


def check_gradients(named_parameters: Iterable[tuple[str, Tensor]]) -> None:
    for name, param in named_parameters:
        if param.requires_grad and not is_compressible(param):
            raise TypeError(
                f"{name} has dtype {param.dtype}, "
                f"but only {', '.join(HOST_DTYPES)} can be compressed"
            )
