"""Text from a store, made safe to print, and sizes."""


def printable(text: str) -> str:
    """Spell out control characters, line breaks and the like, which a terminal would obey."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def size_text(nbytes: float | None) -> str:
    """Spell a size in decimal units."""
    if nbytes is None:
        return "-"
    power = min(sum(nbytes >= 999.5 * 1000**step for step in range(6)), 5)
    return f"{nbytes / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB', 'PB')[power]}"
