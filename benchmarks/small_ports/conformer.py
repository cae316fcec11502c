"""A Conformer audio encoder whose port folds the half steps and the batch norms into weights."""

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
    scale_channel,
    scale_output,
    seeded,
)

WIDTH, HEADS, KERNEL = 48, 4, 7


def sinusoids(length):
    turns = torch.arange(length)[:, None] * 10000.0 ** -(torch.arange(0, WIDTH, 2) / WIDTH)
    return torch.stack([turns.sin(), turns.cos()], -1).flatten(1)


def feed_forward():
    return nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 96), nn.SiLU(), nn.Linear(96, WIDTH))


class ConvolutionModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer_norm = nn.LayerNorm(WIDTH)
        self.sequential = nn.Sequential(
            nn.Conv1d(WIDTH, 2 * WIDTH, 1),
            nn.GLU(1),
            nn.Conv1d(WIDTH, WIDTH, KERNEL, padding=KERNEL // 2, groups=WIDTH),
            nn.BatchNorm1d(WIDTH),
            nn.SiLU(),
            nn.Conv1d(WIDTH, WIDTH, 1),
        )

    def forward(self, x):
        return self.sequential(self.layer_norm(x).permute(1, 2, 0)).permute(2, 0, 1)


class ConformerLayer(nn.Module):
    """Works on (time, batch, channels)."""

    def __init__(self):
        super().__init__()
        self.ffn1 = feed_forward()
        self.self_attn_layer_norm = nn.LayerNorm(WIDTH)
        self.self_attn = nn.MultiheadAttention(WIDTH, HEADS)
        self.conv_module = ConvolutionModule()
        self.ffn2 = feed_forward()
        self.final_layer_norm = nn.LayerNorm(WIDTH)

    def forward(self, x):
        x = x + 0.5 * self.ffn1(x)
        y = self.self_attn_layer_norm(x)
        x = x + self.self_attn(y, y, y, need_weights=False)[0]
        x = x + self.conv_module(x)
        return self.final_layer_norm(x + 0.5 * self.ffn2(x))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.subsample = nn.Sequential(
            nn.Conv1d(20, WIDTH, 3, 1, 1), nn.GELU(), nn.Conv1d(WIDTH, WIDTH, 3, 2, 1), nn.GELU()
        )
        self.register_buffer("positions", sinusoids(32))
        self.conformer_layers = nn.Sequential(*(ConformerLayer() for _ in range(3)))
        self.ctc_head = nn.Linear(WIDTH, 30)

    def forward(self, spectrogram):
        x = self.subsample(spectrogram).permute(2, 0, 1)
        x = self.conformer_layers(x + self.positions[: len(x), None])
        return self.ctc_head(x.transpose(0, 1)).log_softmax(-1)


@torch.no_grad()
def make_reference():
    reference = seeded(Reference, 26)
    random = generator(226)
    for module in reference.modules():
        if isinstance(module, nn.BatchNorm1d):
            module.weight.uniform_(0.6, 1.4, generator=random)
            module.running_mean.normal_(0, 0.2, generator=random)
            module.running_var.uniform_(0.2, 0.6, generator=random)
    return reference


def temporal(weight, bias, groups=1, **options):
    outputs, inputs, kernel = weight.shape
    layer = nn.Conv1d(inputs * groups, outputs, kernel, groups=groups, device="meta", **options)
    return filled(layer, weight, bias)


class Frontend(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        first, _, second, _ = reference.subsample
        self.smooth = temporal(first.weight, first.bias, padding=1)
        self.stride = temporal(second.weight, second.bias, stride=2, padding=1)
        table = sinusoids(32)
        if bug == "sinusoid_layout":
            table = torch.cat([table[:, ::2], table[:, 1::2]], 1)
        self.register_buffer("table", table)

    def forward(self, spectrogram):
        x = functional.gelu(self.stride(functional.gelu(self.smooth(spectrogram)))).mT
        return x + self.table[: x.shape[1]]


class HalfStep(nn.Module):
    def __init__(self, source, scale=0.5):
        super().__init__()
        self.norm = copy_layer_norm(source[0])
        self.up = copy_linear(source[1])
        self.down = linear(source[3].weight * scale, source[3].bias * scale)

    def forward(self, x):
        return x + self.down(functional.silu(self.up(self.norm(x))))


class GlobalStep(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.norm = copy_layer_norm(source.self_attn_layer_norm)
        self.qkv = linear(source.self_attn.in_proj_weight, source.self_attn.in_proj_bias)
        self.out = copy_linear(source.self_attn.out_proj)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        return x + self.out(
            functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        )


class LocalStep(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        first, _, depthwise, norm, _, last = source.sequential
        self.norm = copy_layer_norm(source.layer_norm)
        self.up = linear(first.weight[..., 0], first.bias)
        gain = norm.weight / (norm.running_var + norm.eps).sqrt()
        weight = depthwise.weight * gain[:, None, None]
        if bug == "reversed_kernel" and index == 2:
            weight = weight.flip(-1)
        bias = norm.bias + (depthwise.bias - norm.running_mean) * gain
        self.filter = temporal(weight, bias, groups=WIDTH)
        self.down = linear(last.weight[..., 0], last.bias)
        causal = bug == "causal_padding" and index == 1
        self.padding = (KERNEL - 1, 0) if causal else (KERNEL // 2, KERNEL // 2)
        self.gate_first = bug == "swapped_gate" and index == 0

    def forward(self, x):
        value, gate = self.up(self.norm(x)).chunk(2, -1)
        if self.gate_first:
            value, gate = gate, value
        y = self.filter(functional.pad((value * gate.sigmoid()).mT, self.padding))
        return x + self.down(functional.silu(y).mT)


class Macaron(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        self.opening = HalfStep(source.ffn1)
        self.attend = GlobalStep(source)
        self.convolve = LocalStep(source.conv_module, index, bug)
        self.closing = HalfStep(source.ffn2, 1.0 if bug == "full_step" and index == 1 else 0.5)
        self.norm = copy_layer_norm(source.final_layer_norm)

    def forward(self, x):
        return self.norm(self.closing(self.convolve(self.attend(self.opening(x)))))


class Recognizer(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.frontend = Frontend(reference, bug)
        layers = reference.conformer_layers
        self.blocks = nn.Sequential(*(Macaron(layer, i, bug) for i, layer in enumerate(layers)))
        self.letters = copy_linear(reference.ctc_head)

    def forward(self, spectrogram):
        return self.letters(self.blocks(self.frontend(spectrogram))).log_softmax(-1)


def make_port(reference, bug):
    port = Recognizer(reference, bug)
    if bug == "neighbour_weights":
        port.blocks[2].closing.up = copy_linear(reference.conformer_layers[2].ffn1[1])
    if bug == "one_percent":
        scale_output(port.blocks[2].attend.out, 1.01)
    if bug == "one_channel":
        scale_channel(port.blocks[0].convolve.filter, 13, 1.3)
    return port.eval()


PORT = Port(
    "conformer",
    make_reference,
    make_port,
    lambda: [torch.randn(2, 20, 36, generator=generator(126))],
    {
        "sinusoid_layout": Bug("frontend", "Sines and cosines are in halves, not interleaved."),
        "swapped_gate": Bug("blocks.0.convolve", "The sigmoid is applied to the wrong half."),
        "one_channel": Bug("blocks.0.convolve.filter", "Output channel 13 is 30% too large."),
        "causal_padding": Bug("blocks.1.convolve", "All the padding is on the left."),
        "full_step": Bug("blocks.1.closing.down", "The factor of one half is not folded in."),
        "one_percent": Bug("blocks.2.attend.out", "The output is 1% too large."),
        "reversed_kernel": Bug("blocks.2.convolve.filter", "The kernel is reversed in time."),
        "neighbour_weights": Bug("blocks.2.closing.up", "It has the other half step's weights."),
    },
)
