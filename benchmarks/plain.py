"""The port that a PyTorch user would write: stock modules, eager, with torch.optim.SGD.

It is for timing only, and gets its batches free: one is made on the device and used every step.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn


def _first(values, default):
    return values[0] if values else default


class _Embed(nn.Embedding):
    def forward(self, indices):
        return super().forward(indices.long())


class _LSTM(nn.LSTM):
    def forward(self, x, continues):
        return super().forward(x)[0]


def _loss(weight, axis, scores, labels):
    scores = scores.flatten(0, axis - 1)
    scores = scores.flatten(1) if len(scores) == labels.numel() else scores
    return weight * F.cross_entropy(scores, labels.view(-1, *scores.shape[2:]))


def _translate(spec, bottom):
    match spec.type:
        case "Convolution":
            p = spec.convolution_param
            geometry = (p.kernel_size[0], _first(p.stride, 1), _first(p.pad, 0))
            return nn.Conv2d(
                bottom.shape[1], p.num_output, *geometry, groups=p.group, bias=p.bias_term
            )
        case "Deconvolution":
            p = spec.convolution_param
            sizes = (bottom.shape[1], p.num_output, p.kernel_size[0], p.stride[0])
            module = nn.ConvTranspose2d(*sizes, bias=p.bias_term)
            return module.requires_grad_(bool(spec.param[0].lr_mult))
        case "Crop":
            start = spec.crop_param.offset[0]
            return lambda x, like: x[..., start:, start:][..., : like.shape[2], : like.shape[3]]
        case "Embed":
            return _Embed(spec.embed_param.input_dim, spec.embed_param.num_output)
        case "LSTM":
            return _LSTM(bottom.shape[2], spec.recurrent_param.num_output)
        case "PReLU":
            return nn.PReLU(bottom.shape[1])
        case "InnerProduct" if spec.inner_product_param.axis == 2:
            return nn.Linear(bottom.shape[2], spec.inner_product_param.num_output)
        case "InnerProduct":
            linear = nn.Linear(bottom[0].numel(), spec.inner_product_param.num_output)
            return nn.Sequential(nn.Flatten(), linear)
        case "Pooling":
            p = spec.pooling_param
            if p.global_pooling:
                return nn.AdaptiveAvgPool2d(1)
            kind = nn.MaxPool2d if p.pool == p.MAX else nn.AvgPool2d
            return kind(p.kernel_size, p.stride, p.pad, ceil_mode=True)
        case "LRN":
            p = spec.lrn_param
            if p.norm_region == p.ACROSS_CHANNELS:
                return nn.LocalResponseNorm(p.local_size, p.alpha, p.beta, p.k)
            window = (p.local_size, 1, p.local_size // 2)
            return lambda x: x * (1 + p.alpha * F.avg_pool2d(x * x, *window)) ** -p.beta
        case "BatchNorm":
            return nn.BatchNorm2d(bottom.shape[1])  # with the Scale that follows it
        case "Scale":
            return nn.Identity()
        case "ReLU":
            return nn.ReLU(inplace=True)
        case "Dropout":
            return nn.Dropout(spec.dropout_param.dropout_ratio)
        case "Eltwise":
            return torch.add
        case "Concat":
            return lambda *bottoms: torch.cat(bottoms, 1)
        case "Softmax":
            return nn.Softmax(spec.softmax_param.axis)
        case "SoftmaxWithLoss":
            return partial(_loss, _first(spec.loss_weight, 1), spec.softmax_param.axis)
    raise NotImplementedError(spec.type)


class PlainPort(nn.Module):
    def __init__(self, net, example):
        """`example` has a tensor for each top of the data layers."""
        super().__init__()
        self.steps = []
        blobs = dict(example)
        for spec in (spec for spec in net.layer if spec.bottom):
            bottoms, top = list(spec.bottom), spec.top[0]
            op = _translate(spec, blobs[bottoms[0]])
            if isinstance(op, nn.Module):
                self.add_module(str(len(self.steps)), op)
            self.steps.append((op, bottoms, top))
            with torch.no_grad():
                blobs[top] = op(*(blobs[name] for name in bottoms))
        self.outputs = [spec.top[0] for spec in net.layer if spec.type.startswith("Softmax")]

    def forward(self, blobs):
        blobs = dict(blobs)
        for op, bottoms, top in self.steps:
            blobs[top] = op(*[blobs[name] for name in bottoms])
        return [blobs[name] for name in self.outputs]
