"""A wav2vec 2.0 whose port multiplies frames, bakes in the weight norm and fuses projections."""

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.parametrizations import weight_norm

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_layer_norm,
    copy_linear,
    generator,
    linear,
    own,
    scale_channel,
    scale_output,
    seeded,
)

FEATURES, WIDTH, HEADS, HEAD, SPAN, GROUPS = 32, 48, 4, 12, 8, 4


class ConvLayer(nn.Module):
    def __init__(self, inputs, kernel, stride, normalize=False):
        super().__init__()
        self.conv = nn.Conv1d(inputs, FEATURES, kernel, stride, bias=False)
        self.layer_norm = nn.GroupNorm(FEATURES, FEATURES) if normalize else None
        self.activation = nn.GELU()

    def forward(self, x):
        x = self.conv(x)
        return self.activation(x if self.layer_norm is None else self.layer_norm(x))


class FeatureProjection(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer_norm = nn.LayerNorm(FEATURES)
        self.projection = nn.Linear(FEATURES, WIDTH)

    def forward(self, x):
        return self.projection(self.layer_norm(x))


class PositionalConv(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.Conv1d(WIDTH, WIDTH, SPAN, padding=SPAN // 2, groups=GROUPS)
        self.conv = weight_norm(layer, dim=2)
        self.activation = nn.GELU()

    def forward(self, x):
        return self.activation(self.conv(x.mT)[..., :-1]).mT


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj = nn.Linear(WIDTH, WIDTH)
        self.k_proj = nn.Linear(WIDTH, WIDTH)
        self.v_proj = nn.Linear(WIDTH, WIDTH)
        self.out_proj = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        query, key, value = (
            layer(x).unflatten(-1, (HEADS, HEAD)).transpose(1, 2)
            for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        weights = (query * HEAD**-0.5 @ key.mT).softmax(-1)
        return self.out_proj((weights @ value).transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.intermediate_dense = nn.Linear(WIDTH, 4 * WIDTH)
        self.intermediate_act_fn = nn.GELU()
        self.output_dense = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return self.output_dense(self.intermediate_act_fn(self.intermediate_dense(x)))


class EncoderLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = Attention()
        self.layer_norm = nn.LayerNorm(WIDTH)
        self.feed_forward = FeedForward()
        self.final_layer_norm = nn.LayerNorm(WIDTH)

    def forward(self, x):
        x = self.layer_norm(x + self.attention(x))
        return self.final_layer_norm(x + self.feed_forward(x))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.pos_conv_embed = PositionalConv()
        self.layer_norm = nn.LayerNorm(WIDTH)
        self.layers = nn.Sequential(*(EncoderLayer() for _ in range(3)))

    def forward(self, x):
        return self.layers(self.layer_norm(x + self.pos_conv_embed(x)))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.feature_extractor = nn.Sequential(
            ConvLayer(1, 10, 5, normalize=True),
            ConvLayer(FEATURES, 3, 2),
            ConvLayer(FEATURES, 2, 2),
        )
        self.feature_projection = FeatureProjection()
        self.encoder = Encoder()
        self.lm_head = nn.Linear(WIDTH, 29)

    def forward(self, audio):
        features = self.feature_extractor(audio[:, None]).mT
        return self.lm_head(self.encoder(self.feature_projection(features)))


class Frames(nn.Module):
    """A strided convolution over time with channels last, as a product of frames."""

    def __init__(self, source):
        super().__init__()
        self.size, self.hop = source.kernel_size[0], source.stride[0]
        self.weight = own(source.weight.flatten(1))

    def forward(self, x):
        return functional.linear(x.unfold(1, self.size, self.hop).flatten(2), self.weight)


class TimeNorm(nn.Module):
    """Normalizes each channel over time."""

    def __init__(self, source, bug):
        super().__init__()
        self.gain, self.shift, self.eps = own(source.weight), own(source.bias), source.eps
        self.correction = int(bug == "unbiased_variance")

    def forward(self, x):
        variance, mean = torch.var_mean(x.float(), 1, correction=self.correction, keepdim=True)
        return ((x - mean) * (variance + self.eps).rsqrt()).to(x.dtype) * self.gain + self.shift


class Front(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.frames = nn.ModuleList(Frames(layer.conv) for layer in reference.feature_extractor)
        self.time_norm = TimeNorm(reference.feature_extractor[0].layer_norm, bug)
        norm, last = reference.feature_projection.children()
        self.embed = linear(last.weight * norm.weight, last.bias + last.weight @ norm.bias)

    def forward(self, audio):
        x = functional.gelu(self.time_norm(self.frames[0](audio[..., None])))
        for layer in self.frames[1:]:
            x = functional.gelu(layer(x))
        return self.embed(functional.layer_norm(x, (FEATURES,)))


class AddPositions(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        self.weight, self.bias = own(source.weight), own(source.bias)
        before = SPAN // 2 - (bug == "wrong_end_trimmed")
        self.margins = (before, SPAN - 1 - before)

    def forward(self, x):
        padded = functional.pad(x.mT, self.margins)
        positions = functional.conv1d(padded, self.weight, self.bias, groups=GROUPS)
        return x + functional.gelu(positions).mT


class Context(nn.Module):
    """Attention with one projection, whose query rows carry the scale."""

    def __init__(self, source, index, bug):
        super().__init__()
        query, key, value = source.q_proj, source.k_proj, source.v_proj
        scale = HEAD**-0.5
        bias_scale = 1 if bug == "query_bias_not_scaled" and index == 0 else scale
        self.fused = linear(
            torch.cat([query.weight * scale, key.weight, value.weight]),
            torch.cat([query.bias * bias_scale, key.bias, value.bias]),
        )
        self.join = copy_linear(source.out_proj)
        self.scale = None if bug == "scaled_twice" and index == 1 else 1.0

    def forward(self, x):
        query, key, value = self.fused(x).unflatten(-1, (3, HEADS, HEAD)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, scale=self.scale)
        return self.join(mixed.transpose(1, 2).flatten(2))


class AddAndNorm(nn.Module):
    def __init__(self, branch, norm):
        super().__init__()
        self.branch, self.norm, self.norm_first = branch, copy_layer_norm(norm), False

    def forward(self, x):
        if self.norm_first:
            return x + self.branch(self.norm(x))
        return self.norm(x + self.branch(x))


class Transcriber(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        encoder = reference.encoder
        self.front = Front(reference, bug)
        self.positions = AddPositions(encoder.pos_conv_embed.conv, bug)
        self.settle = copy_layer_norm(encoder.layer_norm)
        self.units = nn.Sequential()
        for index, layer in enumerate(encoder.layers):
            up, _, down = layer.feed_forward.children()
            dense = nn.Sequential(copy_linear(up), nn.GELU(), copy_linear(down))
            self.units.append(AddAndNorm(Context(layer.attention, index, bug), layer.layer_norm))
            self.units.append(AddAndNorm(dense, layer.final_layer_norm))
        self.letters = copy_linear(reference.lm_head)

    def forward(self, audio):
        return self.letters(self.units(self.settle(self.positions(self.front(audio)))))


def make_port(reference, bug):
    port = Transcriber(reference, bug)
    port.units[5].norm_first = bug == "norm_before_branch"
    if bug == "frame_layout":
        port.front.frames[2].weight = own(reference.feature_extractor[2].conv.weight.mT.flatten(1))
    if bug == "one_percent":
        scale_output(port.units[3].branch[2], 1.01)
    if bug == "one_channel":
        scale_channel(port.units[4].branch.join, 30, 1.3)
    return port.eval()


PORT = Port(
    "wav2vec2",
    lambda: seeded(Reference, 205),
    make_port,
    lambda: [torch.randn(2, 440, generator=generator(305))],
    {
        "unbiased_variance": Bug("front.time_norm", "The variance divides by one frame fewer."),
        "frame_layout": Bug("front.frames.2", "The kernel is flattened with time first."),
        "wrong_end_trimmed": Bug("positions", "The first frame is dropped, not the last."),
        "query_bias_not_scaled": Bug("units.0.branch.fused", "The query's bias is not scaled."),
        "scaled_twice": Bug("units.2.branch", "The folded scale is applied again."),
        "one_percent": Bug("units.3.branch.2", "The output is 1% too large."),
        "one_channel": Bug("units.4.branch.join", "Output channel 30 is 30% too large."),
        "norm_before_branch": Bug("units.5", "The norm precedes the branch, not follows the sum."),
    },
)
