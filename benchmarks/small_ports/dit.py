"""A diffusion transformer whose port splits each adaLN projection between the two branches."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    conv,
    copy_conv,
    copy_embedding,
    copy_linear,
    generator,
    linear,
    own,
    scale_channel,
    scale_output,
    seeded,
)

WIDTH, HEADS = 64, 4


def waves(steps, shift=0):
    """Cosines and sines of the integer time steps, always in float32."""
    turns = steps[:, None] * 10000.0 ** -(torch.arange(16, device=steps.device) / (16 - shift))
    return torch.cat([turns.cos(), turns.sin()], 1)


def bare_norm():
    return nn.LayerNorm(WIDTH, 1e-6, elementwise_affine=False)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.proj = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        weights = (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1)
        return self.proj((weights @ v).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = bare_norm(), bare_norm()
        self.attn = Attention()
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 128), nn.GELU("tanh"), nn.Linear(128, WIDTH))
        self.modulation = nn.Sequential(nn.SiLU(), nn.Linear(WIDTH, 6 * WIDTH))

    def forward(self, x, condition):
        shift1, scale1, gate1, shift2, scale2, gate2 = self.modulation(condition)[:, None].chunk(
            6, -1
        )
        x = x + gate1 * self.attn(self.norm1(x) * (1 + scale1) + shift1)
        return x + gate2 * self.mlp(self.norm2(x) * (1 + scale2) + shift2)


class FinalLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm_final = bare_norm()
        self.modulation = nn.Sequential(nn.SiLU(), nn.Linear(WIDTH, 2 * WIDTH))
        self.linear = nn.Linear(WIDTH, 16)

    def forward(self, x, condition):
        shift, scale = self.modulation(condition)[:, None].chunk(2, -1)
        return self.linear(self.norm_final(x) * (1 + scale) + shift)


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.x_embedder = nn.Conv2d(4, WIDTH, 2, 2)
        self.t_embedder = nn.Sequential(nn.Linear(32, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH))
        self.y_embedder = nn.Embedding(10, WIDTH)
        self.pos_embed = nn.Parameter(torch.zeros(16, WIDTH))
        self.blocks = nn.ModuleList(Block() for _ in range(4))
        self.final_layer = FinalLayer()

    def forward(self, latents, steps, labels):
        x = self.x_embedder(latents).flatten(2).mT + self.pos_embed
        condition = self.t_embedder(waves(steps).to(x.dtype)) + self.y_embedder(labels)
        for block in self.blocks:
            x = block(x, condition)
        x = self.final_layer(x, condition).reshape(-1, 4, 4, 2, 2, 4)
        return torch.einsum("nhwpqc->nchpwq", x).reshape(latents.shape)


class Condition(nn.Module):
    """Ends with the SiLU that the reference repeats in every block."""

    def __init__(self, reference, bug):
        super().__init__()
        self.time_in = copy_linear(reference.t_embedder[0])
        self.time_out = copy_linear(reference.t_embedder[2])
        self.classes = copy_embedding(reference.y_embedder)
        self.shift = 1 if bug == "frequency_shift" else 0

    def forward(self, steps, labels):
        classes = self.classes(labels)
        time = self.time_in(waves(steps, self.shift).to(classes.dtype))
        return functional.silu(self.time_out(functional.silu(time)) + classes)


class SelfAttention(nn.Module):
    def __init__(self, source):
        super().__init__()
        weights, biases = source.qkv.weight.chunk(3), source.qkv.bias.chunk(3)
        self.to_q, self.to_k, self.to_v = map(linear, weights, biases)
        self.to_out = copy_linear(source.proj)

    def forward(self, x):
        q, k, v = (
            layer(x).unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for layer in (self.to_q, self.to_k, self.to_v)
        )
        return self.to_out(
            functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        )


class Branch(nn.Module):
    """A residual branch that the condition shifts, scales and gates."""

    def __init__(self, weight, bias, inner):
        super().__init__()
        self.controls = linear(weight, bias)
        self.inner = inner
        self.offset = 1
        self.modulated_skip = False

    def forward(self, x, condition):
        shift, scale, gate = self.controls(condition)[:, None].chunk(3, -1)
        y = functional.layer_norm(x, (WIDTH,), eps=1e-6) * (self.offset + scale) + shift
        return (y if self.modulated_skip else x) + gate * self.inner(y)


class Layer(nn.Module):
    def __init__(self, source):
        super().__init__()
        weights, biases = source.modulation[1].weight.chunk(2), source.modulation[1].bias.chunk(2)
        dense = nn.Sequential(
            copy_linear(source.mlp[0]), nn.GELU("tanh"), copy_linear(source.mlp[2])
        )
        self.attend = Branch(weights[0], biases[0], SelfAttention(source.attn))
        self.feed = Branch(weights[1], biases[1], dense)

    def forward(self, x, condition):
        return self.feed(self.attend(x, condition), condition)


class Unpatch(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        weight, bias = source.modulation[1].weight, source.modulation[1].bias
        if bug != "swapped_shift_and_scale":
            weight, bias = weight.roll(WIDTH, 0), bias.roll(WIDTH)
        self.controls = linear(weight, bias)
        rows = torch.arange(16)
        if bug != "pixel_order":
            rows = rows.reshape(4, 4).T.flatten()
        self.pixels = conv(source.linear.weight[rows, :, None, None], source.linear.bias[rows])

    def forward(self, x, condition):
        scale, shift = self.controls(condition)[:, None].chunk(2, -1)
        x = functional.layer_norm(x, (WIDTH,), eps=1e-6) * (1 + scale) + shift
        return functional.pixel_shuffle(self.pixels(x.mT.unflatten(2, (4, 4))), 2)


class Denoiser(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.condition = Condition(reference, bug)
        self.patches = copy_conv(reference.x_embedder)
        self.positions = own(reference.pos_embed)
        self.layers = nn.ModuleList(map(Layer, reference.blocks))
        self.unpatch = Unpatch(reference.final_layer, bug)

    def forward(self, latents, steps, labels):
        condition = self.condition(steps, labels)
        x = self.patches(latents).flatten(2).mT + self.positions
        for layer in self.layers:
            x = layer(x, condition)
        return self.unpatch(x, condition)


def make_port(reference, bug):
    port = Denoiser(reference, bug)
    if bug == "scale_without_one":
        port.layers[0].feed.offset = 0
    if bug == "relu_for_gelu":
        port.layers[2].feed.inner[1] = nn.ReLU()
    if bug == "residual_after_norm":
        port.layers[3].attend.modulated_skip = True
    if bug == "one_percent":
        scale_output(port.layers[1].attend.controls, 1.01)
    if bug == "one_channel":
        scale_channel(port.layers[2].attend.inner.to_v, 17, 1.3)
    return port.eval()


def make_inputs():
    latents = torch.randn(2, 4, 8, 8, generator=generator(128))
    return [latents, torch.tensor([37, 801]), torch.tensor([3, 8])]


PORT = Port(
    "dit",
    lambda: seeded(Reference, 28),
    make_port,
    make_inputs,
    {
        "frequency_shift": Bug("condition", "The frequency exponents are divided by 15, not 16."),
        "scale_without_one": Bug(
            "layers.0.feed", "It multiplies by the scale, not by one plus it."
        ),
        "one_percent": Bug("layers.1.attend.controls", "The output is 1% too large."),
        "one_channel": Bug("layers.2.attend.inner.to_v", "Output channel 17 is 30% too large."),
        "relu_for_gelu": Bug("layers.2.feed.inner.1", "The activation is ReLU, not GELU."),
        "residual_after_norm": Bug(
            "layers.3.attend", "The residual starts after the modulated norm."
        ),
        "swapped_shift_and_scale": Bug(
            "unpatch.controls", "The fused weight's halves are swapped."
        ),
        "pixel_order": Bug("unpatch.pixels", "The rows are not reordered for the pixel shuffle."),
    },
)
