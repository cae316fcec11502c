"""A Whisper audio encoder whose port keeps channels last and folds the attention scale into fused qkv."""

import math

import torch
from torch import nn
from torch.nn import functional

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

MELS, FRAMES, WIDTH, HEADS, HEAD_SIZE = 20, 36, 48, 4, 12


def sinusoids(length):
    rates = (-math.log(10000) / (WIDTH // 2 - 1) * torch.arange(WIDTH // 2)).exp()
    angles = torch.arange(length)[:, None] * rates
    return torch.cat([angles.sin(), angles.cos()], 1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = nn.Linear(WIDTH, WIDTH)
        self.key = nn.Linear(WIDTH, WIDTH, bias=False)
        self.value = nn.Linear(WIDTH, WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = (
            layer(x).unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        scale = HEAD_SIZE**-0.25
        weights = ((q * scale) @ (k * scale).mT).softmax(-1)
        return self.out((weights @ v).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn = Attention()
        self.attn_ln = nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )
        self.mlp_ln = nn.LayerNorm(WIDTH)

    def forward(self, x):
        x = x + self.attn(self.attn_ln(x))
        return x + self.mlp(self.mlp_ln(x))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv1d(MELS, WIDTH, 3, padding=1)
        self.conv2 = nn.Conv1d(WIDTH, WIDTH, 3, stride=2, padding=1)
        self.register_buffer("positional_embedding", sinusoids(FRAMES // 2))
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.ln_post = nn.LayerNorm(WIDTH)

    def forward(self, mel):
        x = functional.gelu(self.conv2(functional.gelu(self.conv1(mel))))
        x = x.permute(0, 2, 1) + self.positional_embedding
        for block in self.blocks:
            x = block(x)
        return self.ln_post(x)


class WindowProduct(nn.Module):
    """A convolution over time, as a matrix product with windows of channels-last frames."""

    def __init__(self, source):
        super().__init__()
        self.weight = own(source.weight.permute(2, 1, 0).flatten(0, 1))
        self.bias = own(source.bias)
        self.stride, self.padding = source.stride[0], (1, 1)

    def forward(self, x):
        windows = functional.pad(x, (0, 0, *self.padding)).unfold(1, 3, self.stride)
        return functional.linear(windows.mT.flatten(2), self.weight.T, self.bias)


class Frontend(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.widen = WindowProduct(reference.conv1)
        self.shorten = WindowProduct(reference.conv2)
        table = reference.positional_embedding
        if bug == "interleaved_positions":
            table = torch.stack(table.chunk(2, 1), 2).flatten(1)
        self.positions = own(table)

    def forward(self, mel):
        x = functional.gelu(self.widen(mel.mT))
        return functional.gelu(self.shorten(x)) + self.positions


class FusedAttention(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        scale = HEAD_SIZE**-0.5
        parts = [
            (source.query.weight * scale, source.query.bias * scale),
            (source.key.weight, torch.zeros(WIDTH)),
            (source.value.weight, source.value.bias),
        ]
        if bug == "swapped_key_and_value" and index == 2:
            parts[1], parts[2] = parts[2], parts[1]
        weights, biases = zip(*parts, strict=True)
        self.project_in = linear(torch.cat(weights), torch.cat(biases))
        self.project_out = copy_linear(source.out)
        self.scale = None if bug == "scaled_twice" and index == 1 else 1.0

    def forward(self, x):
        q, k, v = self.project_in(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, scale=self.scale)
        return self.project_out(mixed.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        self.first_norm = copy_layer_norm(source.attn_ln)
        self.attention = FusedAttention(source.attn, index, bug)
        self.second_norm = copy_layer_norm(source.mlp_ln)
        self.expand = copy_linear(source.mlp[0])
        self.contract = copy_linear(source.mlp[2])

    def forward(self, x):
        x = x + self.attention(self.first_norm(x))
        return x + self.contract(functional.gelu(self.expand(self.second_norm(x))))


class Exported(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.frontend = Frontend(reference, bug)
        self.stack = nn.Sequential(
            *(Layer(block, i, bug) for i, block in enumerate(reference.blocks))
        )
        self.last_norm = copy_layer_norm(reference.ln_post)
        self.skip_norm = bug == "no_final_norm"

    def forward(self, mel):
        x = self.stack(self.frontend(mel))
        return x if self.skip_norm else self.last_norm(x)


def make_port(reference, bug):
    port = Exported(reference, bug)
    if bug == "same_padding":
        port.frontend.shorten.padding = (0, 1)
    if bug == "dropped_bias":
        port.stack[0].contract.bias = None
    if bug == "one_percent":
        scale_output(port.stack[2].expand, 1.01)
    if bug == "one_channel":
        scale_channel(port.stack[1].attention.project_out, 17, 1.3)
    return port.eval()


PORT = Port(
    "whisper",
    lambda: seeded(Reference, 33),
    make_port,
    lambda: [torch.randn(2, MELS, FRAMES, generator=generator(133))],
    {
        "same_padding": Bug("frontend.shorten", "Only the end is padded, as by TensorFlow's SAME."),
        "interleaved_positions": Bug(
            "frontend", "The position table alternates sines and cosines."
        ),
        "dropped_bias": Bug("stack.0.contract", "The bias is dropped."),
        "scaled_twice": Bug(
            "stack.1.attention", "The scale folded into the query is applied again."
        ),
        "one_channel": Bug("stack.1.attention.project_out", "Output channel 17 is 30% too large."),
        "swapped_key_and_value": Bug(
            "stack.2.attention.project_in", "The parts are fused as q, v, k."
        ),
        "one_percent": Bug("stack.2.expand", "The output is 1% too large."),
        "no_final_norm": Bug("", "The final norm is omitted."),
    },
)
