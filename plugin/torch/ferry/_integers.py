"""Range checks for Python integers, which ctypes would silently truncate."""

import operator

from .errors import InvalidArgumentError

INT_MAX, SIZE_MAX = (1 << 31) - 1, (1 << 64) - 1
MAX_ALIGNMENT = 1 << 16  # of ferryRoute_t.alignment


def check_range(name: str, value: int, minimum: int = 0, maximum: int = INT_MAX) -> int:
    """Returns `value` as an int, if it is in [minimum, maximum]."""
    try:
        value = operator.index(value)
    except TypeError:
        raise InvalidArgumentError(f"{name} is {value!r}; it must be an integer") from None
    if not minimum <= value <= maximum:
        raise InvalidArgumentError(f"{name} is {value}; it must be from {minimum} to {maximum}")
    return value
