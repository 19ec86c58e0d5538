"""The .runstate file: what exact resume needs and a .solverstate has no room for.

docs/snapshots.md gives the format. Later releases must go on reading every version.
"""

import base64
import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from caffe_on_torch.errors import WeightsError
from caffe_on_torch.files import StrPath, reading, replacing

VERSION = 1
_HEADER = re.compile(rb"caffe-on-torch run state ([0-9]{1,9}) ([0-9a-f]{64})")


class SideFile(NamedTuple):
    snapshot: list[str]  # the digests of the files that it was written with
    ranks: list[Any]


def beside(state: StrPath) -> Path:
    """The side file of a solver state."""
    name = Path(state).name.removesuffix(".h5").removesuffix(".solverstate")
    return Path(state).with_name(f"{name}.runstate")


def digests(paths: Sequence[StrPath]) -> list[str]:
    found = []
    for path in paths:
        with reading(path, WeightsError) as name, name.open("rb") as file:
            found.append(hashlib.file_digest(file, "sha256").hexdigest())
    return found


def write(path: StrPath, content: SideFile) -> None:
    with replacing(path, WeightsError) as scratch:
        scratch.write_bytes(with_header(json.dumps(content._asdict(), default=_encode).encode()))


def with_header(body: bytes) -> bytes:
    return (
        f"caffe-on-torch run state {VERSION} {hashlib.sha256(body).hexdigest()}\n".encode() + body
    )


def read(path: StrPath) -> SideFile:
    advice = "or delete it to resume without the data's position and the random state."
    with reading(path, WeightsError) as file:
        first, _, body = file.read_bytes().partition(b"\n")
    header = _HEADER.fullmatch(first.rstrip())
    if header and int(header[1]) > VERSION:
        raise WeightsError(
            f"{path}: this file has version {int(header[1])}, and this release reads up to "
            f"{VERSION}. Upgrade caffe-on-torch, {advice}"
        )
    try:
        if not header or hashlib.sha256(body).hexdigest().encode() != header[2]:
            raise ValueError
        content = json.loads(body, object_hook=_decode)
        return SideFile(list(content["snapshot"]), list(content["ranks"]))
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        raise WeightsError(f"{path}: the file is damaged. Copy it again, {advice}") from None


def _encode(value: Any) -> Any:
    if isinstance(value, bytes):
        return {"$bytes": base64.b64encode(value).decode()}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"$array": value.tobytes(), "dtype": value.dtype.str, "shape": value.shape}
    raise WeightsError(
        f"a layer's run_state holds a {type(value).__name__}. Give numbers, strings, bytes, "
        "NumPy arrays of numbers, and lists and dicts of those."
    )


def _decode(item: dict[str, Any]) -> Any:
    if "$bytes" in item:
        return base64.b64decode(item["$bytes"])
    if "$array" in item:
        if not re.fullmatch(r"[<>|][biuf][1248]", item["dtype"]):
            raise ValueError
        return np.frombuffer(item["$array"], item["dtype"]).reshape(item["shape"]).copy()
    return item
