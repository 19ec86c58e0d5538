"""Layers that read and write HDF5 files. They import h5py only when a net has one."""

import copy
import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from caffe_on_torch.data.lists import read_lines
from caffe_on_torch.data.prefetch import DEPTH, Prefetcher
from caffe_on_torch.data.shards import Agree, Shard
from caffe_on_torch.errors import DefinitionError
from caffe_on_torch.layers.base import Layer, at_least, register_layer
from caffe_on_torch.layers.data import PrefetchingSource, positive
from caffe_on_torch.proto.stored import Shape

log = logging.getLogger(__name__)


@register_layer("HDF5Data")
class HDF5Data(PrefetchingSource):
    """Each top takes rows from the dataset of its own name, in each file of a list in turn."""

    num_tops = at_least(1)

    def setup(self, *bottoms: Shape) -> None:
        from caffe_on_torch.data import hdf5

        param, names = self.spec.hdf5_data_param, list(self.spec.top)
        batch_size = positive(param, "batch_size")
        if self.spec.HasField("transform_param"):
            raise DefinitionError(
                "this type does not transform its data. Remove transform_param; a Power or Scale "
                "layer can shift and scale."
            )
        paths = [path for _, line in read_lines(param.source) for path in line.split()]
        log.info(f"Number of HDF5 files: {len(paths)}")
        rows = hdf5.read_row_shapes(paths[0], names)
        # From a copy, since Caffe draws nothing here, and later fillers must get its numbers.
        seed = copy.deepcopy(self.stream).word() if param.shuffle else None
        source = hdf5.HDF5Batches(paths, names, rows, batch_size, seed)
        self.shapes = [(batch_size, *row) for row in rows]
        self.batches = Prefetcher(source, hdf5.Position(), DEPTH)

    def take_shard(self, shard: Shard, agree: Agree) -> None:
        source: Any = self.batches.source
        source = replace(source, shard=shard, shuffle_seed=agree(source.shuffle_seed))
        self.batches = Prefetcher(source, self.batches.position, DEPTH)

    def run_state(self) -> dict[str, Any]:
        source: Any = self.batches.source
        seed = {} if source.shuffle_seed is None else {"seed": source.shuffle_seed}
        return super().run_state() | seed

    def set_run_state(self, state: dict[str, Any]) -> None:
        super().set_run_state(state)
        source: Any = self.batches.source
        self.batches.source = replace(source, shuffle_seed=state.get("seed"))

    def differences(self, *bottoms: Shape) -> Iterator[str]:
        if self.spec.hdf5_data_param.shuffle:
            yield "shuffle follows random_seed here; Caffe has one fixed order for every run."

    def forward(self) -> list[Tensor]:
        return [self.as_top(array) for array in next(self.batches)]


@register_layer("HDF5Output")
class HDF5Output(Layer):
    """Adds every batch of its two bottoms to the datasets `data` and `label` of a new file."""

    num_bottoms = 2
    num_tops = 0
    needs_host = True

    def setup(self, *bottoms: Shape) -> None:
        if not self.spec.hdf5_output_param.file_name:
            raise DefinitionError("there is no file_name. Give one in hdf5_output_param.")
        self.rows_written = 0
        self.writes = True

    def take_shard(self, shard: Shard, agree: Agree) -> None:
        """The file has one name, so it gets rank 0's batches."""
        self.writes = shard.rank == 0

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        if len({(*shape, 1)[0] for shape in bottoms}) > 1:
            raise DefinitionError(
                f"the bottoms have shapes {[list(shape) for shape in bottoms]}. "
                "Their first axes must be equal."
            )
        return []

    def run_state(self) -> dict[str, Any]:
        return {"rows": self.rows_written}

    def set_run_state(self, state: dict[str, Any]) -> None:
        is_there = os.path.exists(self.spec.hdf5_output_param.file_name)
        self.rows_written = state["rows"] if is_there else 0

    def forward(self, *bottoms: Tensor) -> None:
        from caffe_on_torch.data import hdf5

        data, label = (
            x.detach().to("cpu", torch.float32).reshape(*x.shape, *[1] * (4 - x.ndim)).numpy()
            for x in bottoms
        )
        if self.writes and data.size and label.size:
            path = self.spec.hdf5_output_param.file_name
            hdf5.write_rows(path, {"data": data, "label": label}, self.rows_written)
            self.rows_written += len(data)
