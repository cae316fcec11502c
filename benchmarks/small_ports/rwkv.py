"""An RWKV-4 whose port replaces the recurrence by a softmax and folds the first norm away."""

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

VOCABULARY, WIDTH = 100, 48


def linear_attention(decay, first, keys, values):
    """The recurrence over time, with a running maximum of the exponents for stability."""
    decay, outputs = -decay.exp(), []
    numerator, denominator = torch.zeros_like(keys[:, 0]), torch.zeros_like(keys[:, 0])
    peak = torch.full_like(keys[:, 0], -1e38)
    for key, value in zip(keys.unbind(1), values.unbind(1), strict=True):
        top = torch.maximum(peak, key + first)
        old, new = (peak - top).exp(), (key + first - top).exp()
        outputs.append((old * numerator + new * value) / (old * denominator + new))
        top = torch.maximum(peak + decay, key)
        old, new = (peak + decay - top).exp(), (key - top).exp()
        numerator, denominator, peak = old * numerator + new * value, old * denominator + new, top
    return torch.stack(outputs, 1)


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.time_decay = nn.Parameter(torch.empty(WIDTH))
        self.time_first = nn.Parameter(torch.empty(WIDTH))
        self.time_mix_key = nn.Parameter(torch.empty(WIDTH))
        self.time_mix_value = nn.Parameter(torch.empty(WIDTH))
        self.time_mix_receptance = nn.Parameter(torch.empty(WIDTH))
        self.time_shift = nn.ZeroPad2d((0, 0, 1, -1))
        self.key = nn.Linear(WIDTH, WIDTH, bias=False)
        self.value = nn.Linear(WIDTH, WIDTH, bias=False)
        self.receptance = nn.Linear(WIDTH, WIDTH, bias=False)
        self.output = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        shifted = self.time_shift(x)
        key = self.key(x * self.time_mix_key + shifted * (1 - self.time_mix_key))
        value = self.value(x * self.time_mix_value + shifted * (1 - self.time_mix_value))
        mix = self.time_mix_receptance
        gate = self.receptance(x * mix + shifted * (1 - mix)).sigmoid()
        return self.output(gate * linear_attention(self.time_decay, self.time_first, key, value))


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.time_mix_key = nn.Parameter(torch.empty(WIDTH))
        self.time_mix_receptance = nn.Parameter(torch.empty(WIDTH))
        self.time_shift = nn.ZeroPad2d((0, 0, 1, -1))
        self.key = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.value = nn.Linear(4 * WIDTH, WIDTH, bias=False)
        self.receptance = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        shifted = self.time_shift(x)
        key = self.key(x * self.time_mix_key + shifted * (1 - self.time_mix_key))
        value = self.value(key.relu().square())
        mix = self.time_mix_receptance
        return self.receptance(x * mix + shifted * (1 - mix)).sigmoid() * value


class Block(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.pre_ln = nn.LayerNorm(WIDTH) if index == 0 else None
        self.ln1 = nn.LayerNorm(WIDTH)
        self.attention = SelfAttention()
        self.ln2 = nn.LayerNorm(WIDTH)
        self.feed_forward = FeedForward()

    def forward(self, x):
        if self.pre_ln is not None:
            x = self.pre_ln(x)
        x = x + self.attention(self.ln1(x))
        return x + self.feed_forward(self.ln2(x))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.embeddings = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(*(Block(index) for index in range(4)))
        self.ln_out = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens):
        return self.head(self.ln_out(self.blocks(self.embeddings(tokens))))


@torch.no_grad()
def make_reference():
    reference, random = seeded(Reference, 204), generator(404)
    for name, weight in reference.named_parameters():
        if "time_mix" in name:
            weight.uniform_(0.1, 0.9, generator=random)
        if "time_decay" in name:
            weight.uniform_(-4, 1, generator=random)
    return reference


class Blend(nn.Module):
    """Gives several blends of each token with the one before it, stacked on a new first axis."""

    def __init__(self, shares, wraps=False):
        super().__init__()
        self.shares, self.wraps = own(torch.stack(shares)[:, None, None]), wraps

    def forward(self, x):
        previous = x.roll(1, 1)
        if not self.wraps:
            previous[:, 0] = 0
        return torch.lerp(previous, x, self.shares)


class DecayedAverage(nn.Module):
    """Averages past values, channel by channel, with a softmax over decayed keys."""

    def __init__(self, source, index, bug):
        super().__init__()
        self.log_rate, self.bonus = own(source.time_decay), own(source.time_first)
        self.grace = 0 if bug == "decay_one_step_early" and index == 1 else 1

    def forward(self, keys, values):
        places = torch.arange(keys.shape[1], device=keys.device)
        age = (places[:, None] - places)[..., None]
        decayed = (self.grace - age) * self.log_rate.float().exp()
        offsets = torch.where(age == 0, self.bonus.float(), decayed).masked_fill(age < 0, -math.inf)
        weights = (keys[:, None].float() + offsets).softmax(2)
        return (weights * values[:, None]).sum(2).to(values.dtype)


class TimeMix(nn.Module):
    def __init__(self, block, index, bug):
        super().__init__()
        source = block.attention
        shares = [source.time_mix_receptance, source.time_mix_key, source.time_mix_value]
        if bug == "shares_reversed" and index == 3:
            shares = [1 - share for share in shares]
        self.norm = copy_layer_norm(block.ln1)
        self.blend = Blend(shares)
        self.to_gate = copy_linear(source.receptance)
        self.to_key, self.to_value = copy_linear(source.key), copy_linear(source.value)
        self.average = DecayedAverage(source, index, bug)
        self.back = copy_linear(source.output)
        self.gate = functional.silu if bug == "silu_gate" and index == 2 else torch.sigmoid

    def forward(self, x):
        gate, key, value = self.blend(self.norm(x))
        gate = self.gate(self.to_gate(gate))
        return x + self.back(gate * self.average(self.to_key(key), self.to_value(value)))


class SquaredRelu(nn.Module):
    def __init__(self, square_first):
        super().__init__()
        self.square_first = square_first

    def forward(self, x):
        return x.square().relu() if self.square_first else x.relu().square()


class ChannelMix(nn.Module):
    def __init__(self, block, index, bug):
        super().__init__()
        source = block.feed_forward
        self.norm = copy_layer_norm(block.ln2)
        self.blend = Blend(
            [source.time_mix_receptance, source.time_mix_key], bug == "shift_wraps" and index == 0
        )
        self.to_gate = copy_linear(source.receptance)
        self.network = nn.Sequential(
            copy_linear(source.key),
            SquaredRelu(bug == "square_before_relu" and index == 2),
            copy_linear(source.value),
        )

    def forward(self, x):
        gate, hidden = self.blend(self.norm(x))
        return torch.addcmul(x, self.to_gate(gate).sigmoid(), self.network(hidden))


class Parallel(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        first, last, head = reference.blocks[0].pre_ln, reference.ln_out, reference.head.weight
        table = functional.layer_norm(
            reference.embeddings.weight, (WIDTH,), first.weight, first.bias
        )
        self.table = nn.Embedding.from_pretrained(table.detach(), freeze=False)
        self.mixes = nn.Sequential()
        for index, block in enumerate(reference.blocks):
            self.mixes.extend([TimeMix(block, index, bug), ChannelMix(block, index, bug)])
        shift = None if bug == "norm_bias_not_folded" else head @ last.bias
        self.logits = linear(head * last.weight, shift)

    def forward(self, tokens):
        return self.logits(functional.layer_norm(self.mixes(self.table(tokens)), (WIDTH,)))


def make_port(reference, bug):
    port = Parallel(reference, bug)
    if bug == "one_percent":
        scale_output(port.mixes[0].to_value, 1.01)
    if bug == "one_channel":
        scale_channel(port.mixes[3].to_gate, 30, 1.3)
    return port.eval()


PORT = Port(
    "rwkv",
    make_reference,
    make_port,
    lambda: [torch.randint(VOCABULARY, (2, 16), generator=generator(304))],
    {
        "one_percent": Bug("mixes.0.to_value", "The output is 1% too large."),
        "shift_wraps": Bug("mixes.1.blend", "The first token is blended with the last, not zero."),
        "decay_one_step_early": Bug("mixes.2.average", "Past tokens decay for one step too many."),
        "one_channel": Bug("mixes.3.to_gate", "Output channel 30 is 30% too large."),
        "silu_gate": Bug("mixes.4", "The gate is SiLU, as in later versions, not a sigmoid."),
        "square_before_relu": Bug("mixes.5.network.1", "The square comes before the ReLU."),
        "shares_reversed": Bug("mixes.6.blend", "The current and previous shares are exchanged."),
        "norm_bias_not_folded": Bug("logits", "The last norm's bias is dropped in folding."),
    },
)
