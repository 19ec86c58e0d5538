import numpy as np

import caffe
import caffe_on_torch as cot
from tests.compare import assert_close
from tests.zoo.test_forks import TOLERANCE, qr_image


def test_a_pycaffe_script_detects_the_same(zoo):
    files = [str(zoo / f"WeChatCV-opencv_3rdparty/detect.{x}") for x in ("prototxt", "caffemodel")]
    net, image = caffe.Net(*files, caffe.TEST), qr_image()[0]
    for batch in image, np.concatenate([image, image[..., ::-1]]), image[..., :300]:
        net.blobs["data"].reshape(*batch.shape)
        net.blobs["data"].data[...] = batch
        assert_close(net.forward(), cot.load(*files)(batch), TOLERANCE)
