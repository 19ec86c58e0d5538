"""Blobs as pycaffe and Python layers see them: with NumPy arrays for data and diff."""

from caffe_on_torch.blob import Blob
from caffe_on_torch.errors import DefinitionError
from caffe_on_torch.proto.stored import Floats, Shape


class ArrayBlob:
    """`data` and `diff` are live views: write into them, as in `blob.data[...] = x`."""

    def __init__(self, blob: Blob) -> None:
        self.blob = blob

    @property
    def data(self) -> Floats:
        return self.blob.data_view()

    @property
    def diff(self) -> Floats:
        return self.blob.diff_view()

    @property
    def shape(self) -> Shape:
        return self.blob.shape

    @property
    def count(self) -> int:
        return self.blob.count()

    @property
    def num(self) -> int:
        return self.blob.legacy_shape()[0]

    @property
    def channels(self) -> int:
        return self.blob.legacy_shape()[1]

    @property
    def height(self) -> int:
        return self.blob.legacy_shape()[2]

    @property
    def width(self) -> int:
        return self.blob.legacy_shape()[3]

    def reshape(self, *shape: int) -> None:
        # Scripts from Python 2 compute sizes with `/`, so whole floats pass.
        sizes = tuple(map(int, shape))
        if sizes != shape:
            raise DefinitionError(f"a blob cannot have shape {list(shape)}. Give whole numbers.")
        if sizes != self.shape:
            self.blob.reshape(*sizes)

    def __repr__(self) -> str:
        return repr(self.blob)
