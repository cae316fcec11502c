"""An xLSTM whose port computes the matrix memory in parallel form and fuses the projections."""

import math

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.layers import FeedForward
from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_embedding,
    copy_linear,
    generator,
    linear,
    own,
    seeded,
)

VOCABULARY, WIDTH, HEADS, KEY, VALUE, HIDDEN, DEPTH = 120, 64, 4, 8, 16, 160, 3
GATE_CAP, LOGIT_CAP, EPS = 15, 30, 1e-6


def soft_cap(x, cap):
    return cap * torch.tanh(x / cap)


class Backend(nn.Module):
    """The matrix memory, one token at a time."""

    def forward(self, query, key, value, input_gate, forget_gate):
        memory = value.new_zeros(len(value), HEADS, KEY, VALUE, dtype=torch.float32)
        normalizer, peak, outputs = memory[..., 0], memory[..., 0, :1], []
        for step in range(value.shape[1]):
            q, k, v = (part[:, step].float() for part in (query, key, value))
            write, keep = (gate[:, step, :, None].float() for gate in (input_gate, forget_gate))
            keep = functional.logsigmoid(keep) + peak
            peak = torch.maximum(keep, write)
            keep, write, q = (keep - peak).exp(), (write - peak).exp(), q / math.sqrt(KEY)
            memory = keep[..., None] * memory + (write * k)[..., None] * v[..., None, :]
            normalizer = keep * normalizer + write * k
            divisor = torch.maximum((q * normalizer).sum(-1, keepdim=True).abs(), (-peak).exp())
            outputs.append((q[..., None] * memory).sum(-2) / divisor)
        return torch.stack(outputs, 1).type_as(value)


class MultiHeadLayerNorm(nn.LayerNorm):
    def forward(self, x):
        return functional.layer_norm(x, (VALUE,), eps=self.eps).flatten(2) * self.weight


class MatrixLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k = (nn.Linear(WIDTH, HEADS * KEY, bias=False) for _ in range(2))
        self.v, self.ogate_preact = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
        self.igate_preact, self.fgate_preact = nn.Linear(WIDTH, HEADS), nn.Linear(WIDTH, HEADS)
        self.mlstm_backend, self.ogate_act_fn = Backend(), nn.Sigmoid()
        self.multihead_norm = MultiHeadLayerNorm(WIDTH, EPS, bias=False)
        self.out_proj = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        parts = [layer(x).unflatten(-1, (HEADS, -1)) for layer in (self.q, self.k, self.v)]
        gates = [soft_cap(layer(x), GATE_CAP) for layer in (self.igate_preact, self.fgate_preact)]
        hidden = self.multihead_norm(self.mlstm_backend(*parts, *gates))
        return self.out_proj(self.ogate_act_fn(self.ogate_preact(x)) * hidden)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm_mlstm, self.mlstm_layer = nn.RMSNorm(WIDTH, EPS), MatrixLayer()
        self.norm_ffn, self.ffn = nn.RMSNorm(WIDTH, EPS), FeedForward(WIDTH, HIDDEN)

    def forward(self, x):
        x = x + self.mlstm_layer(self.norm_mlstm(x))
        return x + self.ffn(self.norm_ffn(x))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.embeddings = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(DEPTH)))
        self.out_norm = nn.RMSNorm(WIDTH, EPS)
        self.lm_head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens):
        x = self.out_norm(self.blocks(self.embeddings(tokens)))
        return soft_cap(self.lm_head(x), LOGIT_CAP)


@torch.no_grad()
def make_reference():
    """As in a trained model, forget gates are mostly open, keys resemble queries and logits spread."""
    reference = seeded(Reference, 4107)
    for block in reference.blocks:
        layer = block.mlstm_layer
        layer.fgate_preact.bias += torch.linspace(2, 5, HEADS)
        layer.k.weight.mul_(0.5).add_(layer.q.weight)
    reference.lm_head.weight *= 3
    return reference


def unit(x):
    """An RMS norm without a gain; each gain is folded into the layers that follow."""
    return functional.rms_norm(x, (WIDTH,), eps=EPS)


class Gates(nn.Module):
    """The logarithms of the input and forget gates, each as [batch, head, token]."""

    def __init__(self, source, gain, index, bug):
        super().__init__()
        first, second = source.igate_preact, source.fgate_preact
        biases = [first.bias, second.bias]
        if (bug, index) == ("gate_biases_swapped", 2):
            biases.reverse()
        self.project = linear(torch.cat([first.weight, second.weight]) * gain, torch.cat(biases))
        self.sigmoid_input = bug == "sigmoid_input_gate"

    def forward(self, x):
        write, keep = soft_cap(self.project(x), GATE_CAP).mT.chunk(2, 1)
        if self.sigmoid_input:
            write = functional.logsigmoid(write)
        return write, functional.logsigmoid(keep)


class Decay(nn.Module):
    """The logarithm of the weight that each token gives to each earlier one."""

    def __init__(self):
        super().__init__()
        self.own_step, self.future = False, -math.inf

    def forward(self, write, keep):
        total = keep.float().cumsum(-1)
        start = total - keep if self.own_step else total
        decay = total[..., None] + (write - start)[..., None, :]
        return decay.masked_fill(torch.ones_like(decay, dtype=torch.bool).triu(1), self.future)


class Recall(nn.Module):
    def forward(self, queries, keys, values, decay):
        peak = decay.amax(-1, keepdim=True)
        scores = (queries @ keys.mT).float() * (decay - peak).exp()
        divisor = torch.maximum(scores.sum(-1, keepdim=True).abs(), (-peak).exp())
        return ((scores / divisor).type_as(values) @ values).transpose(1, 2).flatten(2)


class Memory(nn.Module):
    def __init__(self, block, index, bug):
        super().__init__()
        source, gain = block.mlstm_layer, block.norm_mlstm.weight
        weights = [source.q.weight * KEY**-0.5, source.k.weight, source.v.weight]
        self.project = linear(torch.cat([*weights, source.ogate_preact.weight]) * gain)
        self.gates, self.decay, self.recall = Gates(source, gain, index, bug), Decay(), Recall()
        self.norm = nn.GroupNorm(HEADS, WIDTH, EPS, affine=False)
        self.emit = linear(source.out_proj.weight * source.multihead_norm.weight)
        self.gate_first = bug == "gated_before_norm"

    def forward(self, x):
        normed = unit(x)
        *parts, gate = self.project(normed).split([HEADS * KEY, HEADS * KEY, WIDTH, WIDTH], -1)
        parts = [part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts]
        rows = self.recall(*parts, self.decay(*self.gates(normed))).flatten(0, 1)
        gate = gate.sigmoid().flatten(0, 1)
        rows = self.norm(rows * gate) if self.gate_first else self.norm(rows) * gate
        return x + self.emit(rows.view_as(x))


class Gated(nn.Module):
    def __init__(self, block):
        super().__init__()
        weight = torch.cat([block.ffn.gate_proj.weight, block.ffn.up_proj.weight])
        self.widen = linear(weight * block.norm_ffn.weight)
        self.narrow = copy_linear(block.ffn.down_proj)

    def forward(self, x):
        gate, plain = self.widen(unit(x)).split(HIDDEN, -1)
        return x + self.narrow(functional.silu(gate) * plain)


class Parallel(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.words = copy_embedding(reference.embeddings)
        self.memories = nn.ModuleList(
            Memory(block, index, bug) for index, block in enumerate(reference.blocks)
        )
        self.feeds = nn.ModuleList(Gated(block) for block in reference.blocks)
        self.predict = linear(reference.lm_head.weight * reference.out_norm.weight)
        self.capped = bug != "logits_not_capped"

    def forward(self, tokens):
        x = self.words(tokens)
        for memory, feed in zip(self.memories, self.feeds, strict=True):
            x = feed(memory(x))
        logits = self.predict(unit(x))
        return soft_cap(logits, LOGIT_CAP) if self.capped else logits


def make_port(reference, bug):
    port = Parallel(reference, bug)
    if bug == "forgets_own_step":
        port.memories[1].decay.own_step = True
    if bug == "future_masked_with_zero":
        port.memories[2].decay.future = 0
    if bug == "norm_over_all_heads":
        port.memories[2].norm.num_groups = 1
    if bug == "halves_swapped":
        port.feeds[1].widen.weight = own(port.feeds[1].widen.weight.roll(HIDDEN, 0))
    return port.eval()


PORT = Port(
    "xlstm",
    make_reference,
    make_port,
    lambda: [torch.randint(VOCABULARY, (2, 24), generator=generator(5107))],
    {
        "sigmoid_input_gate": Bug(
            "memories.0.gates", "The input gate is a sigmoid, not an exponential."
        ),
        "gated_before_norm": Bug("memories.0", "The output gate comes before the norm."),
        "forgets_own_step": Bug("memories.1.decay", "A token's forget gate also acts on itself."),
        "future_masked_with_zero": Bug(
            "memories.2.decay", "Later tokens get 0, not minus infinity."
        ),
        "halves_swapped": Bug("feeds.1.widen", "The gate and the plain half are swapped."),
        "gate_biases_swapped": Bug(
            "memories.2.gates.project", "The input and forget biases are swapped."
        ),
        "norm_over_all_heads": Bug(
            "memories.2.norm", "The norm has one group, not one for each head."
        ),
        "logits_not_capped": Bug("", "The logits' soft cap is missing."),
    },
)
