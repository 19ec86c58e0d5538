"""Names that mean something to a terminal, a spreadsheet, Graphviz, rich or matplotlib."""

# Each with the text that must be shown for it.
AWKWARD = {
    "[bold red]x[/]": "[bold red]x[/]",
    "\x1b[2Jwiped\x07": r"\x1b[2Jwiped\x07",
    "two\nlines": r"two\nlines",
    "a\u202eb": r"a\u202eb",
    '=SUM(1,"2")': '=SUM(1,"2")',
    r"$\frac{$ and $x^$": r"$\frac{$ and $x^$",
    "_class/<b>&amp;'": "_class/<b>&amp;'",
    "a = 1 (* 2 = 3 loss)": "a = 1 (* 2 = 3 loss)",
    "模型": "模型",
}


def written(name):
    """As it stands between the quotes of a prototxt."""
    return "".join(f"\\{byte:03o}" for byte in name.encode())
