"""Names and shapes as plain text, for tables and pictures."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """`text` on one line, with what a terminal would obey, or a font lacks, spelled as escapes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def shape_text(shape: Sequence[int | None] | None) -> str:
    """Such as 64x20x?x?, where sizes of None are unknown."""
    if shape is None:
        return "?"
    return "x".join("?" if size is None else str(size) for size in shape) or "scalar"
