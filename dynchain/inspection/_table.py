"""Tables in plain text."""

from collections.abc import Sequence


def format_table(rows: Sequence[Sequence[str]], alignments: str) -> str:
    """The first row is the heading. `alignments` has '<' or '>' for each column."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    ruled = [rows[0], ["-" * width for width in widths], *rows[1:]]
    cells = ([f"{cell:{side}{width}}" for cell, side, width in zip(row, alignments, widths)] for row in ruled)
    return "\n".join("  ".join(row).rstrip() for row in cells)


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"
