import ctypes

CLOSE_RANGE = 436  # On all architectures.


def has_close_range():
    """Linux 5.9 and later, unless a container denies it."""
    no_descriptor = ctypes.c_uint(2**32 - 1)
    return ctypes.CDLL(None).syscall(CLOSE_RANGE, no_descriptor, no_descriptor, 0) == 0
