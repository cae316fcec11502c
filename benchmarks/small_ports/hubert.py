"""A HuBERT whose port frames audio with time first, folds the weight norm and fuses attention."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_layer_norm,
    copy_linear,
    filled,
    generator,
    linear,
    own,
    scale_output,
    seeded,
)

FEATURES, WIDTH, HEADS, REACH, GROUPS = 32, 64, 4, 8, 4
HEAD = WIDTH // HEADS


class ConvLayer(nn.Module):
    def __init__(self, inputs, kernel, stride, normed=False):
        super().__init__()
        self.conv = nn.Conv1d(inputs, FEATURES, kernel, stride, bias=False)
        self.layer_norm = nn.GroupNorm(FEATURES, FEATURES) if normed else None
        self.activation = nn.GELU()

    def forward(self, x):
        x = self.conv(x)
        return self.activation(x if self.layer_norm is None else self.layer_norm(x))


class FeatureEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv_layers = nn.Sequential(
            ConvLayer(1, 10, 5, normed=True), ConvLayer(FEATURES, 3, 2), ConvLayer(FEATURES, 2, 2)
        )

    def forward(self, audio):
        return self.conv_layers(audio[:, None])


class FeatureProjection(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer_norm = nn.LayerNorm(FEATURES)
        self.projection = nn.Linear(FEATURES, WIDTH)

    def forward(self, x):
        return self.projection(self.layer_norm(x))


class WeightNormConv(nn.Module):
    """A grouped convolution whose weight has a learned length for each tap."""

    def __init__(self):
        super().__init__()
        self.weight_g = nn.Parameter(torch.empty(1, 1, REACH))
        self.weight_v = nn.Parameter(torch.empty(WIDTH, WIDTH // GROUPS, REACH))
        self.bias = nn.Parameter(torch.empty(WIDTH))

    def forward(self, x):
        weight = self.weight_g * self.weight_v / self.weight_v.norm(dim=(0, 1), keepdim=True)
        return functional.conv1d(x, weight, self.bias, padding=REACH // 2, groups=GROUPS)


class PositionalConvEmbedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = WeightNormConv()
        self.activation = nn.GELU()

    def forward(self, x):
        return self.activation(self.conv(x.transpose(1, 2))[..., :-1]).transpose(1, 2)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (
            nn.Linear(WIDTH, WIDTH) for _ in range(4)
        )

    def forward(self, x):
        query, key, value = (
            part.unflatten(-1, (HEADS, HEAD)).transpose(1, 2)
            for part in (self.q_proj(x) * HEAD**-0.5, self.k_proj(x), self.v_proj(x))
        )
        return self.out_proj(((query @ key.mT).softmax(-1) @ value).transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.intermediate_dense = nn.Linear(WIDTH, 4 * WIDTH)
        self.intermediate_act_fn = nn.GELU()
        self.output_dense = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return self.output_dense(self.intermediate_act_fn(self.intermediate_dense(x)))


class Layer(nn.Module):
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
        self.pos_conv_embed = PositionalConvEmbedding()
        self.layer_norm = nn.LayerNorm(WIDTH)
        self.layers = nn.Sequential(*(Layer() for _ in range(3)))

    def forward(self, x):
        return self.layers(self.layer_norm(x + self.pos_conv_embed(x)))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.feature_extractor = FeatureEncoder()
        self.feature_projection = FeatureProjection()
        self.encoder = Encoder()
        self.lm_head = nn.Linear(WIDTH, 29)

    def forward(self, audio):
        features = self.feature_extractor(audio).transpose(1, 2)
        return self.lm_head(self.encoder(self.feature_projection(features)))


@torch.no_grad()
def make_reference():
    """The seeded network, with positive lengths for the taps of the positional convolution."""
    reference = seeded(Reference, 904)
    reference.encoder.pos_conv_embed.conv.weight_g.uniform_(1.5, 3.5, generator=generator(904))
    return reference


class Frames(nn.Module):
    """A strided convolution as a matrix product on frames, with time before channels."""

    def __init__(self, source):
        super().__init__()
        self.weight = own(source.weight.flatten(1).T)
        self.size, self.step = source.kernel_size[0], source.stride[0]

    def forward(self, x):
        return x.unfold(1, self.size, self.step).flatten(2) @ self.weight


class TimeNorm(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        self.gain, self.shift, self.eps = own(source.weight), own(source.bias), source.eps
        self.axes = (1, 2) if bug == "one_norm_group" else 1

    def forward(self, x):
        variance, mean = torch.var_mean(x, self.axes, correction=0, keepdim=True)
        return (x - mean) * (variance + self.eps).rsqrt() * self.gain + self.shift


class Frontend(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        first, *others = reference.feature_extractor.conv_layers
        self.filters = Frames(first.conv)
        self.level = TimeNorm(first.layer_norm, bug)
        self.shorten = nn.ModuleList(Frames(layer.conv) for layer in others)
        norm, last = reference.feature_projection.children()
        self.widen = linear(last.weight * norm.weight, last.bias + last.weight @ norm.bias)

    def forward(self, audio):
        x = functional.gelu(self.level(self.filters(audio[..., None])))
        for layer in self.shorten:
            x = functional.gelu(layer(x))
        return self.widen(functional.layer_norm(x, (FEATURES,)))


class Positions(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        weights = source.pos_conv_embed.conv
        axes = (1, 2) if bug == "weight_norm_axis" else (0, 1)
        weight = weights.weight_g * functional.normalize(weights.weight_v, dim=axes)
        layer = nn.Conv1d(WIDTH, WIDTH, REACH, groups=GROUPS, device="meta")
        self.nearby = filled(layer, weight, weights.bias)
        self.norm = copy_layer_norm(source.layer_norm)
        before = REACH // 2 - (bug == "padding_side")
        self.padding = before, REACH - 1 - before

    def forward(self, x):
        return self.norm(x + functional.gelu(self.nearby(functional.pad(x.mT, self.padding))).mT)


class Listen(nn.Module):
    """Self-attention, with the scale of the scores folded into the query's weights."""

    def __init__(self, source, index, bug):
        super().__init__()
        query, key, value, out = source.attention.children()
        bias_scale = 1 if bug == "query_bias_unscaled" and index == 1 else HEAD**-0.5
        self.fused = linear(
            torch.cat([query.weight * HEAD**-0.5, key.weight, value.weight]),
            torch.cat([query.bias * bias_scale, key.bias, value.bias]),
        )
        self.out = copy_linear(out)
        self.norm = copy_layer_norm(source.layer_norm)
        self.scale = None if bug == "scaled_twice" and index == 2 else 1.0

    def forward(self, x):
        parts = self.fused(x).unflatten(-1, (3, HEADS, HEAD)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*parts, scale=self.scale)
        return self.norm(x + self.out(mixed.transpose(1, 2).flatten(2)))


class Transform(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        self.up = copy_linear(source.feed_forward.intermediate_dense)
        self.down = copy_linear(source.feed_forward.output_dense)
        self.norm = copy_layer_norm(source.final_layer_norm)
        self.quick = bug == "quick_gelu" and index == 0

    def forward(self, x):
        hidden = self.up(x)
        hidden = hidden * (1.702 * hidden).sigmoid() if self.quick else functional.gelu(hidden)
        return self.norm(x + self.down(hidden))


class Recogniser(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.frontend = Frontend(reference, bug)
        self.positions = Positions(reference.encoder, bug)
        self.steps = nn.Sequential()
        for index, layer in enumerate(reference.encoder.layers):
            self.steps.extend([Listen(layer, index, bug), Transform(layer, index, bug)])
        self.letters = copy_linear(reference.lm_head)

    def forward(self, audio):
        return self.letters(self.steps(self.positions(self.frontend(audio))))


def make_port(reference, bug):
    port = Recogniser(reference, bug)
    if bug == "one_percent":
        scale_output(port.steps[5].up, 1.01)
    if bug == "one_channel":
        port.frontend.shorten[1].weight.data[:, 11] *= 0.7
    return port.eval()


PORT = Port(
    "hubert",
    make_reference,
    make_port,
    lambda: [torch.randn(2, 440, generator=generator(1904))],
    {
        "one_norm_group": Bug("frontend.level", "The norm has one group, not one per channel."),
        "one_channel": Bug("frontend.shorten.1", "Output channel 11 is 30% too small."),
        "padding_side": Bug("positions", "The even kernel's longer padding is after, not before."),
        "weight_norm_axis": Bug(
            "positions.nearby", "The weight is normalised by filter, not by tap."
        ),
        "quick_gelu": Bug("steps.1", "The GELU is approximated with a sigmoid."),
        "query_bias_unscaled": Bug(
            "steps.2.fused", "The scale is not folded into the query's bias."
        ),
        "scaled_twice": Bug("steps.4", "Scores are scaled although the query already is."),
        "one_percent": Bug("steps.5.up", "The output is 1% too large."),
    },
)
