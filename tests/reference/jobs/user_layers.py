"""Python layers, written as Caffe's users write them. They run under both pycaffes."""

import json

import numpy as np

import caffe


class Blobs(caffe.Layer):
    """Two clouds of points. Like FCN's data layers, it loads in `reshape`."""

    def setup(self, bottom, top):
        self.options = json.loads(self.param_str)
        self.random = np.random.RandomState(self.phase)
        self.calls = ["setup"]

    def reshape(self, bottom, top):
        self.calls.append("reshape")
        count = self.random.choice(self.options["sizes"])
        self.labels = self.random.randint(2, size=count)
        self.points = self.random.randn(count, 2, 5, 5) + self.labels[:, None, None, None]
        top[0].reshape(*self.points.shape)
        top[1].reshape(int(count), 1)

    def forward(self, bottom, top):
        self.calls.append("forward")
        top[0].data[...] = self.points
        top[1].data[:, 0] = self.labels


class Squares(caffe.Layer):
    """A loss that ignores its weight, as many do."""

    def setup(self, bottom, top):
        pass

    def reshape(self, bottom, top):
        self.diff = np.zeros_like(bottom[0].data)
        top[0].reshape(1)

    def forward(self, bottom, top):
        self.diff[...] = bottom[0].data - bottom[1].data
        top[0].data[...] = np.sum(self.diff**2) / bottom[0].num / 2

    def backward(self, top, propagate_down, bottom):
        self.asked = list(propagate_down)
        for index, sign in enumerate((1, -1)):
            if propagate_down[index]:
                bottom[index].diff[...] = sign * self.diff / bottom[index].num


class Cubes(caffe.Layer):
    """A loss that finds its gradient during forward, from the weight in its top's diff."""

    def setup(self, bottom, top):
        pass

    def reshape(self, bottom, top):
        top[0].reshape(1)

    def forward(self, bottom, top):
        top[0].data[0] = np.sum(bottom[0].data ** 3)
        bottom[0].diff[...] = 3 * bottom[0].data ** 2 * top[0].diff[0]

    def backward(self, top, propagate_down, bottom):
        pass


class Gain(caffe.Layer):
    """y = g x + b, with a learned g for each channel."""

    def setup(self, bottom, top):
        self.blobs.add_blob(1)
        self.blobs[0].reshape(bottom[0].channels, 1, 1)
        self.blobs[0].data[...] = float(self.param_str)
        self.blobs.add_blob(1)

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].data.shape)

    def forward(self, bottom, top):
        self.x = bottom[0].data.copy()
        top[0].data[...] = self.x * self.blobs[0].data + self.blobs[1].data

    def backward(self, top, propagate_down, bottom):
        self.blobs[0].diff[:, 0, 0] += (top[0].diff * self.x).sum((0, 2, 3))
        self.blobs[1].diff[0] += top[0].diff.sum()
        bottom[0].diff[...] = top[0].diff * self.blobs[0].data


class Positives(caffe.Layer):
    """The rows that start with a positive value. As in Faster R-CNN, forward sets the shape."""

    def setup(self, bottom, top):
        top[0].reshape(1, bottom[0].shape[1])

    def reshape(self, bottom, top):
        pass

    def forward(self, bottom, top):
        self.rows = bottom[0].data[:, 0] > 0
        kept = bottom[0].data[self.rows]
        top[0].reshape(*kept.shape)
        top[0].data[...] = kept

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = 0
        bottom[0].diff[self.rows] = top[0].diff


class Failing(caffe.Layer):
    """Raises in the method that param_str names."""

    def visit(self, method):
        if method == self.param_str:
            raise ZeroDivisionError("in " + method)

    def setup(self, bottom, top):
        self.visit("setup")

    def reshape(self, bottom, top):
        top[0].reshape(1)

    def forward(self, bottom, top):
        self.visit("forward")

    def backward(self, top, propagate_down, bottom):
        self.visit("backward")


class Placeholder(caffe.Layer):
    """Only gives a shape. The script writes the values."""

    def setup(self, bottom, top):
        top[0].reshape(3, 2)
        top[0].data[...] = 4
        self.phase = "its own"

    def reshape(self, bottom, top):
        pass

    def forward(self, bottom, top):
        assert self.phase == "its own"
