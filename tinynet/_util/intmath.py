"""Integer division that rounds up, without the rounding errors of floating point."""


def ceil_div(numerator: int, denominator: int) -> int:
    """The quotient, rounded towards positive infinity."""
    return -(-numerator // denominator)


def round_up(value: int, multiple: int) -> int:
    """The smallest multiple of the positive `multiple` that is at least `value`."""
    return ceil_div(value, multiple) * multiple
