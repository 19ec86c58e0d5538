"""What an export gives back."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Exported:
    """The files that were written. For weights alone, there are no inputs and no outputs."""

    files: tuple[Path, ...]
    # Each input's shape, with a name in place of each size that may vary.
    inputs: dict[str, tuple[int | str, ...]] = field(default_factory=dict)
    outputs: tuple[str, ...] = ()
    # The largest difference from the source, as a share of that output's largest value.
    error: float = 0.0
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        lines = [f"Wrote {' and '.join(map(str, self.files))}"]
        for name, shape in self.inputs.items():
            lines.append(f"Input {name!r}: [{', '.join(map(str, shape))}]")
        if self.outputs:
            lines.append(f"Outputs: {', '.join(map(repr, self.outputs))}")
        lines += self.notes
        if self.outputs:
            lines.append(f"Checked against the source net: relative error {self.error:.1e}")
        return "\n".join(lines)
