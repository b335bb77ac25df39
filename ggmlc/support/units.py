"""Sizes as people read them."""


def _scaled(number: int, units: tuple[str, ...]) -> str:
    power = min((len(str(number)) - 1) // 3, len(units) - 1)
    value = number / 1000**power
    return f"{value:.{0 if value >= 100 or not power else 1}f}{units[power]}"


def byte_size(size: int) -> str:
    return _scaled(size, (" B", " kB", " MB", " GB", " TB"))


def count(number: int) -> str:
    return _scaled(number, ("", "K", "M", "B", "T"))
