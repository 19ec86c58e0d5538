"""Nested lists and dicts of arrays as one .npz file, which Python 3.6 and ours both read."""

import json

import numpy as np


def pack(value, prefix=""):
    """A flat dict of arrays. Everything else goes into one of them, as JSON."""
    arrays = {}

    def strip(item):
        if isinstance(item, np.generic):
            return item.item()
        key = str(len(arrays))
        is_bytes = isinstance(item, bytes)
        arrays[prefix + key] = np.frombuffer(item, np.uint8) if is_bytes else np.array(item)
        return {"$bytes" if is_bytes else "$array": key}

    text = json.dumps(value, default=strip)
    arrays[prefix + "json"] = np.frombuffer(text.encode(), np.uint8)
    return arrays


def unpack(arrays, prefix=""):
    def restore(item):
        if "$array" in item:
            return arrays[prefix + item["$array"]]
        return arrays[prefix + item["$bytes"]].tobytes() if "$bytes" in item else item

    return json.loads(arrays[prefix + "json"].tobytes().decode(), object_hook=restore)


def seeded(shape, seed, low=-1.0, high=1.0):
    """The same values on both sides, so that they need not be recorded."""
    return np.asarray(np.random.RandomState(seed).uniform(low, high, tuple(shape)), np.float32)


def seeded_blob(layer_type, layer_index, blob_index, shape):
    """Test weights. Statistics have to be positive."""
    low = 0.5 if layer_type == "BatchNorm" else -1.0
    return seeded(shape, 1000 + 10 * layer_index + blob_index, low)
