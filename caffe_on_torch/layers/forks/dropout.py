"""The forks' options on Dropout."""

from torch import Tensor

from caffe_on_torch.layers.activations import Dropout
from caffe_on_torch.layers.forks.variants import variant_of
from caffe_on_torch.proto.schema import Message


def _differs(spec: Message) -> bool:
    return spec.dropout_param.sample_weights_test or not spec.dropout_param.scale_train


@variant_of("Dropout", _differs)
class ForkDropout(Dropout):
    """Fast R-CNN can scale in TEST, not TRAIN; Bayesian SegNet drops values in TEST too."""

    def forward(self, x: Tensor) -> Tensor:
        param = self.spec.dropout_param
        y = self.drop(x) if self.training or param.sample_weights_test else x
        return y if param.scale_train else y * (1 - self.ratio)
