"""With `check` on, a library's message carries its dtype and count, which its receiver compares."""

from mixcomm import _core

_LABEL_BYTES = 64


class Labelled:
    """Stands in for a staged tensor, at the price of a copy."""

    def __init__(self, staged: _core.Staged, buffer: _core.Buffer, sending: bool) -> None:
        self.expected = f"{buffer.dtype}[{buffer.count}]"
        self._staged = staged
        self._message = memoryview(bytearray(_LABEL_BYTES + buffer.nbytes))
        if sending:
            self._message[:_LABEL_BYTES] = self.expected.encode().ljust(_LABEL_BYTES)
            self._message[_LABEL_BYTES:] = staged.view()

    @property
    def label(self) -> str:
        return bytes(self._message[:_LABEL_BYTES]).decode(errors="replace").strip()

    def view(self) -> memoryview:
        return self._message

    def write_back(self) -> None:
        self._staged.view()[:] = self._message[_LABEL_BYTES:]
        self._staged.write_back()
