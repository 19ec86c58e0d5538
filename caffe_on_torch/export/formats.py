"""The model formats. Each writes a trace, and runs what it wrote as a user would."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor

from caffe_on_torch.export.source import Source, to_source
from caffe_on_torch.export.symbols import NeedsFixedSize, NotExportable
from caffe_on_torch.export.tracing import Trace
from caffe_on_torch.export.weights import SOURCE_MARK
from caffe_on_torch.extras import require

Tensors: TypeAlias = Mapping[str, Tensor]
Runner: TypeAlias = Callable[[Tensors], Tensors]
# Takes the trace, an input with no open axis of size 1, and the paths to write.
Format: TypeAlias = Callable[..., Runner]

_NARROWED = "torch.export's program refuses some of them. A larger --input_shape may keep them open"


def write_onnx(trace: Trace, example: Tensors, path: Path) -> Runner:
    require("onnx", "export")
    runtime = require("onnxruntime", "export")
    from caffe_on_torch.export import onnx_graph, onnx_images  # noqa: F401 (it adds converters)

    chunks, inputs, outputs = onnx_graph.to_onnx(trace)
    with path.open("wb") as file:
        file.writelines(chunks)
    options = runtime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = torch.get_num_threads()
    with _running("ONNX Runtime cannot load this net"):
        session = runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def run(given: Tensors) -> Tensors:
        feed = {inputs[name]: x.contiguous().numpy() for name, x in given.items()}
        with _running("ONNX Runtime cannot run this net"):
            tops = session.run(list(outputs.values()), feed)
        return dict(zip(outputs, map(torch.from_numpy, tops), strict=True))

    return run


def write_source(trace: Trace, example: Tensors, path: Path, weights: Path) -> Runner:
    safetensors = require("safetensors.numpy", "export")
    source = to_source(trace)
    path.write_text(source.text, encoding="utf-8")
    arrays = {key: x.detach().contiguous().numpy() for key, x in source.weights.items()}
    weights.write_bytes(safetensors.save(arrays, SOURCE_MARK))
    with torch.random.fork_rng([]):  # torch's modules draw their first weights
        module = _executed(path.read_text(encoding="utf-8"))["load"](weights)
    return _calling(module, source)


def write_program(trace: Trace, example: Tensors, path: Path) -> Runner:
    source = to_source(trace)
    with torch.random.fork_rng([]):
        module = _executed(source.text)["Net"]().eval()
    module.load_state_dict(source.weights)
    arguments = tuple(example[name] for name in source.inputs)
    shapes = [dict.fromkeys(trace.axes[name], torch.export.Dim.AUTO) for name in source.inputs]
    refusal = NeedsFixedSize if any(shapes) else NotExportable
    with _quiet():
        with _running("torch.export cannot follow this net", refusal):
            program = torch.export.export(module, arguments, dynamic_shapes=tuple(shapes))
        with path.open("wb") as file:
            torch.export.save(program, file)
        with path.open("rb") as saved:
            run = _calling(torch.export.load(saved).module(), source)

    def guarded(given: Tensors) -> Tensors:
        # torch may have narrowed an axis to the sizes that round as the example's do.
        with _running(_NARROWED if any(shapes) else "the exported program cannot run", refusal):
            return run(given)

    return guarded


FORMATS: dict[str, Format] = {".onnx": write_onnx, ".py": write_source, ".pt2": write_program}


def _executed(text: str) -> dict[str, Any]:
    names: dict[str, Any] = {}
    require("safetensors", "export")
    exec(compile(text, "<exported net>", "exec"), names)
    return names


def _calling(module: Callable[..., Tensors], source: Source) -> Runner:
    return lambda given: module(*(given[name] for name in source.inputs))


@contextmanager
def _running(failure: str, refusal: type[NotExportable] = NotExportable) -> Iterator[None]:
    """These libraries' errors have no common base."""
    try:
        yield
    except (MemoryError, OSError):
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise refusal(f"{failure}: {reason}") from error


@contextmanager
def _quiet() -> Iterator[None]:
    logger = logging.getLogger("torch")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
