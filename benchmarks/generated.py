"""The benchmark's architectures, from their papers, for a machine that does not have the zoo."""

from caffe_on_torch.proto import schema


class Sketch:
    """A net under construction. Each method adds layers and returns the name of the last top."""

    def __init__(self):
        self.net = schema.NetParameter()

    def add(self, kind, *bottoms, in_place=False, **options):
        name = f"{kind.lower()}{len(self.net.layer)}"
        top = bottoms[0] if in_place else name
        self.net.layer.add(name=name, type=kind, bottom=bottoms, top=[top], **options)
        return top

    def relu(self, x):
        return self.add("ReLU", x, in_place=True)

    def conv(self, x, outputs, size, stride=1, pad=None, group=1, norm=False, relu=True):
        options = {
            "num_output": outputs,
            "kernel_size": [size],
            "stride": [stride],
            "pad": [size // 2 if pad is None else pad],
            "group": group,
            "bias_term": not norm,
            "weight_filler": {"type": "xavier"},
        }
        x = self.add("Convolution", x, convolution_param=options)
        if norm:
            self.add("BatchNorm", x, in_place=True)
            self.add("Scale", x, in_place=True, scale_param={"bias_term": True})
        return self.relu(x) if relu else x

    def pool(self, x, size=3, stride=2, pad=0, method="MAX"):
        options = {"pool": method, "kernel_size": size, "stride": stride, "pad": pad}
        return self.add("Pooling", x, pooling_param=options)

    def average(self, x):
        return self.add("Pooling", x, pooling_param={"pool": "AVE", "global_pooling": True})

    def lrn(self, x, **options):
        return self.add("LRN", x, lrn_param={"alpha": 1e-4} | options)

    def dense(self, x, outputs):
        options = {"num_output": outputs, "weight_filler": {"type": "xavier"}}
        return self.add("InnerProduct", x, inner_product_param=options)

    def dropout(self, x):
        return self.add("Dropout", x, in_place=True)


def lenet(s, x):
    for outputs in (20, 50):
        x = s.pool(s.conv(x, outputs, 5, pad=0, relu=False), 2)
    return s.dense(s.relu(s.dense(x, 500)), 10)


def cifar(s, x, full):
    def norm(x):
        return s.lrn(x, local_size=3, norm_region="WITHIN_CHANNEL") if full else x

    x = norm(s.relu(s.pool(s.conv(x, 32, 5, relu=False))))
    x = norm(s.pool(s.conv(x, 32, 5), method="AVE"))
    x = s.pool(s.conv(x, 64, 5), method="AVE")
    return s.dense(x if full else s.dense(x, 64), 10)


def caffenet(s, x):
    x = s.lrn(s.pool(s.conv(x, 96, 11, stride=4, pad=0)))
    x = s.lrn(s.pool(s.conv(x, 256, 5, group=2)))
    x = s.pool(s.conv(s.conv(s.conv(x, 384, 3), 384, 3, group=2), 256, 3, group=2))
    for _ in range(2):
        x = s.dropout(s.relu(s.dense(x, 4096)))
    return s.dense(x, 1000)


_INCEPTION_STAGES = [
    [(64, 96, 128, 16, 32, 32), (128, 128, 192, 32, 96, 64)],
    [
        (192, 96, 208, 16, 48, 64),
        (160, 112, 224, 24, 64, 64),
        (128, 128, 256, 24, 64, 64),
        (112, 144, 288, 32, 64, 64),
        (256, 160, 320, 32, 128, 128),
    ],
    [(256, 160, 320, 32, 128, 128), (384, 192, 384, 48, 128, 128)],
]


def googlenet(s, x):
    """Without the two auxiliary classifiers."""
    x = s.lrn(s.pool(s.conv(x, 64, 7, stride=2)))
    x = s.lrn(s.conv(s.conv(x, 64, 1), 192, 3))
    for stage in _INCEPTION_STAGES:
        x = s.pool(x)
        for one, to_three, three, to_five, five, pooled in stage:
            branches = [
                s.conv(x, one, 1),
                s.conv(s.conv(x, to_three, 1), three, 3),
                s.conv(s.conv(x, to_five, 1), five, 5),
                s.conv(s.pool(x, stride=1, pad=1), pooled, 1),
            ]
            x = s.add("Concat", *branches)
    return s.dense(s.dropout(s.average(x)), 1000)


def squeezenet(s, x):
    x = s.conv(x, 64, 3, stride=2, pad=0)
    for stage in ((16, 16), (32, 32), (48, 48, 64, 64)):
        x = s.pool(x)
        for width in stage:
            x = s.conv(x, width, 1)
            x = s.add("Concat", s.conv(x, 4 * width, 1), s.conv(x, 4 * width, 3))
    return s.average(s.conv(s.dropout(x), 1000, 1))


def resnet50(s, x):
    x = s.pool(s.conv(x, 64, 7, stride=2, norm=True))
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 2 if width > 64 and not block else 1
            shortcut = x if block else s.conv(x, 4 * width, 1, stride, norm=True, relu=False)
            x = s.conv(s.conv(x, width, 1, stride, norm=True), width, 3, norm=True)
            x = s.relu(s.add("Eltwise", shortcut, s.conv(x, 4 * width, 1, norm=True, relu=False)))
    return s.dense(s.average(x), 1000)


def mobilenet(s, x):
    x, width = s.conv(x, 32, 3, stride=2, norm=True), 32
    for outputs in (64, 128, 128, 256, 256, *[512] * 6, 1024, 1024):
        stride = 2 if outputs > max(width, 64) else 1
        x, width = (
            s.conv(s.conv(x, width, 3, stride, group=width, norm=True), outputs, 1, norm=True),
            outputs,
        )
    return s.conv(s.average(x), 1000, 1, relu=False)


def deploy_net(architecture, image):
    sketch = Sketch()
    shape = {"shape": [{"dim": [1, *image]}]}
    sketch.net.layer.add(name="data", type="Input", top=["data"], input_param=shape)
    sketch.add("Softmax", architecture(sketch, "data"))
    return sketch.net
