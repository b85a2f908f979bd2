"""Text from a store, made safe to print."""


def printable(text: str) -> str:
    """Spell out control characters, line breaks and the like, which a terminal would obey."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)
