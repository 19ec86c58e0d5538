"""Batches of images with a label for each pixel. The labels travel as one more channel."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from caffe_on_torch.data.datum import Image
from caffe_on_torch.data.image_list import ImageListBatches
from caffe_on_torch.data.images import opencv, read_picture
from caffe_on_torch.data.lists import ListedImage, read_lines
from caffe_on_torch.data.parallel import parallel_map
from caffe_on_torch.data.transformer import Cropper, Crops
from caffe_on_torch.errors import DataError, located
from caffe_on_torch.proto.stored import Shape
from caffe_on_torch.rng import RandomStream


def read_pairs(path: str) -> tuple[list[ListedImage], list[str]]:
    """The images of a list, each labelled with the index of its label image; and those."""
    images: list[ListedImage] = []
    label_files = []
    for number, line in read_lines(path):
        if len(words := line.split()) != 2:
            raise DataError(
                f"{path}:{number}: the line has {len(words)} words. Write an image's name, a "
                "space and its label image's name; names cannot hold spaces."
            )
        images.append(ListedImage(words[0], len(images), number))
        label_files.append(words[1])
    return images, label_files


@dataclass(frozen=True)
class RandomWindow(Cropper):
    """Crops to a height and width that may differ, at a random place in both phases."""

    window: tuple[int, int]  # 0, 0 for the whole image

    def shape(self, image: Shape) -> Shape:
        if self.window[0] > image[1] or self.window[1] > image[2]:
            raise DataError(
                f"crop_height and crop_width, {list(self.window)}, are larger than the image, "
                f"{list(image[1:])}."
            )
        return (image[0], *self.window) if all(self.window) else image

    def __call__(self, images: Sequence[Image], stream: RandomStream) -> Crops:
        _, height, width = self.shape(images[0].shape)
        choices = [
            (1 + self.mirror, x.shape[1] - height + 1, x.shape[2] - width + 1) for x in images
        ]
        windows = stream.words(3 * len(images)).reshape(-1, 3) % np.array(choices)
        pixels = [
            image[:, top : top + height, left : left + width][:, :, :: -1 if mirrored else 1]
            for image, (mirrored, top, left) in zip(images, windows.tolist(), strict=True)
        ]
        return Crops(np.array(pixels), windows.T)


@dataclass(frozen=True)
class DenseBatches(ImageListBatches):
    label_files: list[str]

    def listed_files(self) -> list[str]:
        return super().listed_files() + [self.root + name for name in self.label_files]

    def _read(self, batch: list[ListedImage]) -> list[Image]:
        images = parallel_map(self._read_pair, batch)
        self.cropper.check(images, lambda i: f"{self.path}:{batch[i].line}: {batch[i].name}")
        return images

    def _read_pair(self, item: ListedImage) -> Image:
        cv2 = opencv()
        with located(f"{self.path}:{item.line}"):
            picture = read_picture(self.root + item.name, self.color, *self.new_size)
            labels = read_picture(self.root + self.label_files[item.label], False)
            if all(self.new_size):
                # Blending class numbers would make up classes.
                labels = cv2.resize(labels, self.new_size[::-1], interpolation=cv2.INTER_NEAREST)
            if labels.shape[:2] != picture.shape[:2]:
                raise DataError(
                    f"the image has size {list(picture.shape[:2])}, but its labels "
                    f"{list(labels.shape[:2])}. Correct them, or set new_height and new_width."
                )
        return np.dstack([picture, labels]).transpose(2, 0, 1)
