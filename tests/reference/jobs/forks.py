import caffe
from jobs import text_file
from jobs.nets import weights


def loaded(prototxt, path):
    return weights(caffe.Net(text_file(prototxt), caffe.TEST, weights=path))


def forward(prototxt, path, inputs):
    net = caffe.Net(text_file(prototxt), caffe.TEST, weights=path)
    return dict(sorted(net.forward(**inputs).items()))
