"""Seeding references, and building a port's layers from copies of their weights."""

import torch
from torch import nn

NORMS = (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.BatchNorm2d)


def generator(seed):
    return torch.Generator().manual_seed(seed)


@torch.no_grad()
def seeded(build, seed):
    """Build a model with random weights at realistic scales, leaving the global seed alone."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = build()
        for module in model.modules():
            for name, weight in module.named_parameters(recurse=False):
                if "bias" in name:
                    weight.normal_(0, 0.1)
                elif isinstance(module, NORMS):
                    weight.uniform_(0.6, 1.4)
                elif isinstance(module, nn.Embedding):
                    weight.normal_(0, 0.05)
                else:
                    weight.normal_(0, weight[0].numel() ** -0.5)
            if isinstance(module, nn.BatchNorm2d):
                module.running_mean.normal_(0, 0.2)
                module.running_var.uniform_(0.3, 1.2)
    return model.eval()


def own(tensor):
    """A parameter that holds a contiguous copy of `tensor`; None stays None."""
    if tensor is None:
        return None
    return nn.Parameter(tensor.detach().clone(memory_format=torch.contiguous_format))


def filled(layer, weight, bias):
    layer.weight, layer.bias = own(weight), own(bias)
    return layer


def linear(weight, bias=None):
    return filled(nn.Linear(weight.shape[1], weight.shape[0], device="meta"), weight, bias)


def conv(weight, bias, **options):
    outputs, inputs, *kernel = weight.shape
    return filled(nn.Conv2d(inputs, outputs, tuple(kernel), device="meta", **options), weight, bias)


def copy_linear(source):
    return linear(source.weight, source.bias)


def copy_conv(source):
    return conv(source.weight, source.bias, stride=source.stride, padding=source.padding)


def copy_layer_norm(source):
    return filled(nn.LayerNorm(source.normalized_shape, source.eps), source.weight, source.bias)


def copy_embedding(source):
    return nn.Embedding.from_pretrained(source.weight.detach().clone(), freeze=False)


def gain_and_shift(norm):
    gain = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return gain, norm.bias - gain * norm.running_mean


@torch.no_grad()
def scale_output(layer, factor):
    """Multiply the whole output of a linear or convolution layer."""
    layer.weight *= factor
    if layer.bias is not None:
        layer.bias *= factor


@torch.no_grad()
def scale_channel(layer, channel, factor, axis=0):
    """Multiply one output channel; `axis` is the weight's axis of output channels."""
    layer.weight.select(axis, channel).mul_(factor)
    if layer.bias is not None:
        layer.bias[channel] *= factor
