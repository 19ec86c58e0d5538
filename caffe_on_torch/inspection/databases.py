"""Describing an LMDB or a LevelDB from its keys and a sample of its records."""

import os
import random
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from caffe_on_torch.data.datum import Record
from caffe_on_torch.data.stores import RecordStore, decode_record, open_store
from caffe_on_torch.errors import DataError
from caffe_on_torch.files import StrPath
from caffe_on_torch.inspection.kinds import Report
from caffe_on_torch.inspection.statistics import Statistics
from caffe_on_torch.proto import schema, wire

_ENCODED = schema.Datum.DESCRIPTOR.fields_by_name["encoded"].number


def describe(path: StrPath, kind: str, most: int) -> Report:
    folder = Path(path).parent if Path(path).is_file() else path
    store = open_store(os.fspath(folder), kind.upper())
    keys = store.keys()
    forms: Counter[tuple[tuple[int, ...], str]] = Counter()
    labels: Counter[int] = Counter()
    values, failures, first_failure = Statistics(), 0, ""
    for record in _sample(store, keys, most):
        try:
            image, label = decode_record(store, None, record)
        except DataError as error:
            failures, first_failure = failures + 1, first_failure or str(error)
            continue
        form = "floats" if image.dtype.kind == "f" else "encoded" if _encoded(record) else "bytes"
        forms[image.shape, form] += 1
        labels[label] += 1
        values.add(image)

    sampled, problems = min(most, len(keys)), []
    if not keys:
        problems.append("The database has no records.")
    if failures:
        problems.append(f"{failures} of {sampled} records cannot be read. First, {first_failure}")
    if values.nan or values.inf:
        problems.append(f"There are {values.nan} NaN and {values.inf} infinite values.")
    ends = [key.decode(errors="backslashreplace") for key in keys[:1] + keys[-1:]]
    return {
        "records": len(keys),
        "first_key": ends[0] if keys else None,
        "last_key": ends[1] if keys else None,
        "sampled": sampled,
        **values.summary(),
        "images": [{"shape": s, "stored_as": f, "records": n} for (s, f), n in forms.most_common()],
        "labels": [{"label": label, "records": labels[label]} for label in sorted(labels)],
        "problems": problems,
    }


def _sample(store: RecordStore, keys: list[bytes], most: int) -> Iterator[Record]:
    """From all over the database, which may be sorted by label. The same ones each time."""
    if most >= len(keys):
        yield from store.records(views=True)
        return
    for index in sorted(random.Random(0).sample(range(len(keys)), most)):
        yield next(store.records(keys[index - 1] if index else None))


def _encoded(record: Record) -> bool:
    fields = wire.fields(memoryview(record[1]))
    return any(field.number == _ENCODED and bytes(field.encoded)[-1] for field in fields)
