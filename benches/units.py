"""Writes quantities to about three digits, with a unit. A missing one becomes an empty cell."""

import numpy as np

MB = 1_000_000


def number(value: float) -> str:
    return np.format_float_positional(value, 3, fractional=False, trim="-")


def rate(per_second: float) -> str:
    if per_second >= 1e6:
        return f"{per_second / 1e6:.2f}M"
    return f"{number(per_second / 1e3)}k" if per_second >= 1e4 else f"{per_second:,.0f}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{number(seconds * scale)} {unit}"


def megabytes(size: float | None) -> str:
    return "" if size is None else f"{size / MB:,.0f} MB"
