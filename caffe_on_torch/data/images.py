"""Image files, through OpenCV as in Caffe: BGR, and resized without antialiasing."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from caffe_on_torch.errors import DataError, located
from caffe_on_torch.extras import require
from caffe_on_torch.files import reading

# Height, width, channels; uint8.
Picture: TypeAlias = NDArray[Any]
_PNG = b"\x89PNG\r\n\x1a\n"


def opencv() -> Any:
    return require("cv2", "images")


def _is_cut_png(content: bytes) -> bool:
    """OpenCV fills memory for all that a chunk claims, up to 2 GiB, before it finds that out."""
    if not content.startswith(_PNG):
        return False
    at, kind = len(_PNG), b""
    while at < len(content) and kind != b"IEND":
        length, kind = int.from_bytes(content[at : at + 4]), content[at + 4 : at + 8]
        at += 12 + length
    return at > len(content)


def decode_picture(content: bytes, color: bool | None) -> Picture:
    """Three channels, one, or with None as many as the file has."""
    cv2 = opencv()
    mode = {True: cv2.IMREAD_COLOR, False: cv2.IMREAD_GRAYSCALE, None: cv2.IMREAD_UNCHANGED}[color]
    try:
        picture = (
            None if _is_cut_png(content) else cv2.imdecode(np.frombuffer(content, np.uint8), mode)
        )
    except cv2.error:
        picture = None
    if picture is None:
        raise DataError("OpenCV cannot decode this as an image. Replace it, or leave it out.")
    if picture.dtype != np.uint8:
        raise DataError(
            f"the image holds {picture.dtype} values. Set force_color or force_gray to reduce "
            "them to 8 bits."
        )
    return np.atleast_3d(picture)


def encode_picture(picture: Picture, extension: str) -> bytes:
    cv2 = opencv()
    try:
        done, content = cv2.imencode(f".{extension}", picture)
    except cv2.error:
        done = False
    if not done:
        raise DataError(f"OpenCV cannot encode the image as {extension!r}. Try png or jpg.")
    return content.tobytes()


def resize(picture: Picture, height: int, width: int) -> Picture:
    return np.atleast_3d(opencv().resize(picture, (width, height)))


def check_new_size(height: int, width: int, names: str) -> None:
    if (height or width) and not (min(height, width) > 0 and 3 * height * width < 2**31):
        raise DataError(
            f"{names} are {height} and {width}. Set neither, or both to a positive size of "
            "fewer than 2^31 values."
        )


def read_file(path: str) -> bytes:
    with reading(path, DataError) as file:
        return file.read_bytes()


def read_picture(path: str, color: bool, height: int = 0, width: int = 0) -> Picture:
    content = read_file(path)
    with located(path):
        picture = decode_picture(content, color)
    return resize(picture, height, width) if height else picture
