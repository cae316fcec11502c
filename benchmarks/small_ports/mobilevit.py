"""A MobileViT whose port folds batch norms and keeps a patch's pixels on an axis of their own."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    conv,
    copy_layer_norm,
    copy_linear,
    generator,
    linear,
    scale_channel,
    scale_output,
    seeded,
)

PATCH, HEADS = 2, 4


class ConvLayer(nn.Sequential):
    def __init__(self, inputs, outputs, kernel, stride=1, groups=1, act=True):
        super().__init__()
        self.convolution = nn.Conv2d(
            inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False
        )
        self.normalization = nn.BatchNorm2d(outputs)
        if act:
            self.activation = nn.SiLU()


class InvertedResidual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.expand_1x1 = ConvLayer(inputs, 2 * inputs, 1)
        self.conv_3x3 = ConvLayer(2 * inputs, 2 * inputs, 3, stride, 2 * inputs)
        self.reduce_1x1 = ConvLayer(2 * inputs, outputs, 1, act=False)
        self.use_residual = stride == 1 and inputs == outputs

    def forward(self, x):
        y = self.reduce_1x1(self.conv_3x3(self.expand_1x1(x)))
        return x + y if self.use_residual else y


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.dense = nn.Linear(width, width)

    def forward(self, x):
        query, key, value = (
            layer(x).unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        weights = (query @ key.mT / query.shape[-1] ** 0.5).softmax(-1)
        return self.dense((weights @ value).transpose(1, 2).flatten(2))


class TransformerLayer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layernorm_before = nn.LayerNorm(width)
        self.attention = Attention(width)
        self.layernorm_after = nn.LayerNorm(width)
        self.intermediate = nn.Sequential(nn.Linear(width, 2 * width), nn.SiLU())
        self.output = nn.Linear(2 * width, width)

    def forward(self, x):
        x = x + self.attention(self.layernorm_before(x))
        return x + self.output(self.intermediate(self.layernorm_after(x)))


class MobileLayer(nn.Module):
    def __init__(self, inputs, outputs, width):
        super().__init__()
        self.downsampling_layer = InvertedResidual(inputs, outputs, 2)
        self.conv_kxk = ConvLayer(outputs, outputs, 3)
        self.conv_1x1 = nn.Conv2d(outputs, width, 1, bias=False)
        self.transformer = nn.Sequential(TransformerLayer(width), TransformerLayer(width))
        self.layernorm = nn.LayerNorm(width)
        self.conv_projection = ConvLayer(width, outputs, 1)
        self.fusion = ConvLayer(2 * outputs, outputs, 3)

    def forward(self, x):
        x = self.downsampling_layer(x)
        local = self.conv_1x1(self.conv_kxk(x))
        batch, width, rows, columns = local.shape
        y = local.reshape(-1, PATCH, columns // PATCH, PATCH).transpose(1, 2)
        y = y.reshape(batch, width, -1, PATCH**2).transpose(1, 3).flatten(0, 1)
        y = self.layernorm(self.transformer(y))
        y = y.view(batch, PATCH**2, -1, width).transpose(1, 3)
        y = y.reshape(-1, columns // PATCH, PATCH, PATCH).transpose(1, 2)
        y = self.conv_projection(y.reshape(batch, width, rows, columns))
        return self.fusion(torch.cat([x, y], 1))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv_stem = ConvLayer(3, 16, 3, 2)
        self.encoder = nn.Sequential(
            InvertedResidual(16, 16, 1), MobileLayer(16, 32, 48), MobileLayer(32, 40, 64)
        )
        self.conv_1x1_exp = ConvLayer(40, 96, 1)
        self.classifier = nn.Linear(96, 20)

    def forward(self, images):
        x = self.conv_1x1_exp(self.encoder(self.conv_stem(images)))
        return self.classifier(x.mean((2, 3)))


def folded(source, eps=None):
    """One convolution that does the work of a convolution and its batch norm."""
    layer, norm = source.convolution, source.normalization
    gain = norm.weight * (norm.running_var + (eps or norm.eps)).rsqrt()
    result = conv(
        layer.weight * gain[:, None, None, None],
        norm.bias - norm.running_mean * gain,
        stride=layer.stride,
        padding=layer.padding,
    )
    result.groups, result.in_channels = layer.groups, layer.in_channels
    return result


class Bottleneck(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.widen = folded(source.expand_1x1)
        self.spatial = folded(source.conv_3x3)
        self.narrow = folded(source.reduce_1x1)
        self.skip = source.use_residual
        self.activate_last = False

    def forward(self, x):
        y = self.narrow(functional.silu(self.spatial(functional.silu(self.widen(x)))))
        if self.activate_last:
            y = functional.silu(y)
        return x + y if self.skip else y


class Regroup(nn.Module):
    """Turns a channels-last map into (batch, pixel of the patch, patch, width)."""

    def __init__(self, by_window):
        super().__init__()
        self.order = (0, 1, 3, 2, 4, 5) if by_window else (0, 2, 4, 1, 3, 5)

    def forward(self, x):
        batch, rows, columns, width = x.shape
        x = x.reshape(batch, rows // PATCH, PATCH, columns // PATCH, PATCH, width)
        return x.permute(self.order).reshape(batch, PATCH**2, -1, width)


class Encoder(nn.Module):
    def __init__(self, source):
        super().__init__()
        attention = source.attention
        parts = (attention.query, attention.key, attention.value)
        self.first_norm = copy_layer_norm(source.layernorm_before)
        self.packed = linear(
            torch.cat([part.weight for part in parts]), torch.cat([part.bias for part in parts])
        )
        self.merge = copy_linear(attention.dense)
        self.second_norm = copy_layer_norm(source.layernorm_after)
        self.up = copy_linear(source.intermediate[0])
        self.activation = nn.SiLU()
        self.down = copy_linear(source.output)

    def forward(self, x):
        packed = self.packed(self.first_norm(x)).unflatten(-1, (3, HEADS, -1))
        mixed = functional.scaled_dot_product_attention(*packed.permute(3, 0, 1, 4, 2, 5))
        x = x + self.merge(mixed.transpose(2, 3).flatten(3))
        return x + self.down(self.activation(self.up(self.second_norm(x))))


class Global(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        self.local = folded(source.conv_kxk)
        self.lift = linear(source.conv_1x1.weight.flatten(1))
        self.regroup = Regroup(bug == "patch_axes_swapped" and index == 0)
        self.encoders = nn.Sequential(*(Encoder(layer) for layer in source.transformer))
        self.norm = copy_layer_norm(source.layernorm)
        self.lower = folded(source.conv_projection)
        self.fuse = folded(source.fusion)
        self.skip_last = bug == "fusion_order" and index == 1

    def forward(self, x):
        batch, _, rows, columns = x.shape
        y = self.lift(functional.silu(self.local(x)).permute(0, 2, 3, 1))
        y = self.norm(self.encoders(self.regroup(y)))
        y = y.permute(0, 3, 1, 2).reshape(batch, -1, rows // PATCH, columns // PATCH)
        y = functional.silu(self.lower(functional.pixel_shuffle(y, PATCH)))
        return functional.silu(self.fuse(torch.cat([y, x] if self.skip_last else [x, y], 1)))


class Folded(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        first, *others = reference.encoder
        self.entry = folded(reference.conv_stem)
        self.body = nn.Sequential(Bottleneck(first))
        for index, layer in enumerate(others):
            self.body.extend([Bottleneck(layer.downsampling_layer), Global(layer, index, bug)])
        self.exit = folded(reference.conv_1x1_exp, 1e-3 if bug == "folding_epsilon" else None)
        self.classes = copy_linear(reference.classifier)

    def forward(self, images):
        x = self.body(functional.silu(self.entry(images)))
        return self.classes(functional.silu(self.exit(x)).flatten(2).mean(2))


def make_port(reference, bug):
    port = Folded(reference, bug)
    if bug == "reflected_padding":
        port.body[0].spatial.padding_mode = "reflect"
    if bug == "activated_bottleneck":
        port.body[3].activate_last = True
    if bug == "gelu_for_silu":
        port.body[4].encoders[0].activation = nn.GELU()
    if bug == "one_percent":
        scale_output(port.body[2].fuse, 1.01)
    if bug == "one_channel":
        scale_channel(port.body[2].encoders[1].merge, 13, 0.7)
    return port.eval()


PORT = Port(
    "mobilevit",
    lambda: seeded(Reference, 504),
    make_port,
    lambda: [torch.randn(2, 3, 48, 48, generator=generator(604))],
    {
        "reflected_padding": Bug("body.0.spatial", "The border is reflected, not zero."),
        "patch_axes_swapped": Bug("body.2.regroup", "Sequences hold adjacent pixels, not strided."),
        "one_channel": Bug("body.2.encoders.1.merge", "Output channel 13 is 30% too small."),
        "one_percent": Bug("body.2.fuse", "The output is 1% too large."),
        "activated_bottleneck": Bug("body.3", "The linear bottleneck is followed by SiLU."),
        "gelu_for_silu": Bug("body.4.encoders.0.activation", "The activation is GELU, not SiLU."),
        "fusion_order": Bug("body.4", "The skip is concatenated last, not first."),
        "folding_epsilon": Bug("exit", "The batch norm is folded with epsilon 1e-3, not 1e-5."),
    },
)
