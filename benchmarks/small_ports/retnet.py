"""A RetNet in parallel form whose port is recurrent, with fused projections and folded scales."""

import math

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_linear,
    generator,
    linear,
    own,
    scale_channel,
    scale_output,
    seeded,
)

VOCABULARY, WIDTH, HEADS, KEY, VALUE, HIDDEN, EPS = 100, 48, 4, 12, 24, 96, 1e-6


def rotate_every_two(x):
    return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)


class RelativePosition(nn.Module):
    def forward(self, x):
        places = torch.arange(x.shape[1], device=x.device)
        rates = 10000 ** -torch.linspace(0, 1, KEY // 2, device=x.device)
        angles = places[:, None] * rates.repeat_interleave(2)
        decay = torch.log(1 - 2.0 ** (-5 - torch.arange(HEADS, device=x.device)))
        mask = torch.exp((places[:, None] - places) * decay[:, None, None]).tril()
        mask = mask / mask.sum(-1, keepdim=True).sqrt()
        return tuple(part.to(x.dtype) for part in (angles.sin(), angles.cos(), mask))


class MultiScaleRetention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj = nn.Linear(WIDTH, WIDTH, bias=False)
        self.k_proj = nn.Linear(WIDTH, WIDTH, bias=False)
        self.v_proj = nn.Linear(WIDTH, HEADS * VALUE, bias=False)
        self.g_proj = nn.Linear(WIDTH, HEADS * VALUE, bias=False)
        self.group_norm = nn.RMSNorm(VALUE, EPS, elementwise_affine=False)
        self.out_proj = nn.Linear(HEADS * VALUE, WIDTH, bias=False)

    def forward(self, x, position):
        sin, cos, mask = position
        query, key, value = (
            part.unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for part in (self.q_proj(x), self.k_proj(x) * KEY**-0.5, self.v_proj(x))
        )
        query, key = (part * cos + rotate_every_two(part) * sin for part in (query, key))
        scores = query @ key.mT * mask
        scores = scores / scores.sum(-1, keepdim=True).abs().clamp(min=1)
        retained = self.group_norm((scores @ value).transpose(1, 2)).flatten(2)
        return self.out_proj(functional.silu(self.g_proj(x)) * retained)


class GatedLinearUnit(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1 = nn.Linear(WIDTH, HIDDEN, bias=False)
        self.gate = nn.Linear(WIDTH, HIDDEN, bias=False)
        self.fc2 = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x):
        return self.fc2(functional.gelu(self.fc1(x)) * self.gate(x))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.retention_layer_norm = nn.RMSNorm(WIDTH, EPS)
        self.retention = MultiScaleRetention()
        self.final_layer_norm = nn.RMSNorm(WIDTH, EPS)
        self.ffn = GatedLinearUnit()

    def forward(self, x, position):
        x = x + self.retention(self.retention_layer_norm(x), position)
        return x + self.ffn(self.final_layer_norm(x))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed_tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.retnet_rel_pos = RelativePosition()
        self.layers = nn.ModuleList(Layer() for _ in range(3))
        self.layer_norm = nn.RMSNorm(WIDTH, EPS)
        self.output_projection = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens):
        x = self.embed_tokens(tokens) * math.sqrt(WIDTH)
        position = self.retnet_rel_pos(x)
        for layer in self.layers:
            x = layer(x, position)
        return self.output_projection(self.layer_norm(x))


def in_halves(weight):
    """Reorders each head's rows from adjacent pairs to two halves."""
    return weight.reshape(HEADS, KEY // 2, 2, WIDTH).transpose(1, 2).reshape(-1, WIDTH)


def copy_norm(source):
    norm = nn.RMSNorm(WIDTH, EPS)
    norm.weight = own(source.weight)
    return norm


class Spin(nn.Module):
    def __init__(self, bug):
        super().__init__()
        self.span = KEY // 2 if bug == "usual_rotary_rates" else KEY // 2 - 1

    def forward(self, x):
        rates = 10000 ** -(torch.arange(KEY // 2, device=x.device) / self.span)
        angles = torch.arange(x.shape[1], device=x.device)[:, None, None] * rates
        (first, second), cos, sin = x.float().chunk(2, -1), angles.cos(), angles.sin()
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).type_as(x)


class Scan(nn.Module):
    """Retention one token at a time; a last column of the state carries the sum of scores."""

    def __init__(self):
        super().__init__()
        self.decays = [1 - 2 ** (-5 - head) for head in range(HEADS)]
        self.read_first = False

    def forward(self, queries, keys, values):
        decay = torch.tensor(self.decays, device=keys.device)[:, None, None]
        extended = functional.pad(values.float(), (0, 1), value=1)
        state, mass, outputs = extended.new_zeros(len(keys), HEADS, KEY, VALUE + 1), 0, []
        for step in range(keys.shape[1]):
            before, mass = state, mass * decay + 1
            state = state * decay + keys[:, step, :, :, None] * extended[:, step, :, None]
            read = queries[:, step, :, None].float() @ (before if self.read_first else state)
            read = read / mass.sqrt()
            outputs.append((read[..., :-1] / read[..., -1:].abs().clamp(min=1)).squeeze(2))
        return torch.stack(outputs, 1).type_as(values)


class HeadNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.centred = False

    def forward(self, x):
        norm = functional.layer_norm if self.centred else functional.rms_norm
        return norm(x, (VALUE,), eps=EPS).flatten(2)


class Remember(nn.Module):
    def __init__(self, layer, bug):
        super().__init__()
        source = layer.retention
        self.norm = copy_norm(layer.retention_layer_norm)
        self.address = linear(
            torch.cat(
                [in_halves(source.q_proj.weight), in_halves(source.k_proj.weight) * KEY**-0.5]
            )
        )
        self.payload = linear(torch.cat([source.v_proj.weight, source.g_proj.weight]))
        self.spin, self.scan, self.head_norm = Spin(bug), Scan(), HeadNorm()
        self.emit = copy_linear(source.out_proj)
        self.activation = functional.silu

    def forward(self, x):
        normed = self.norm(x)
        queries, keys = self.spin(self.address(normed).unflatten(-1, (-1, KEY))).chunk(2, 2)
        values, gate = self.payload(normed).chunk(2, -1)
        retained = self.head_norm(self.scan(queries, keys, values.unflatten(-1, (HEADS, VALUE))))
        return x + self.emit(retained * self.activation(gate))


class Transform(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.norm = copy_norm(layer.final_layer_norm)
        self.widen = linear(torch.cat([layer.ffn.fc1.weight, layer.ffn.gate.weight]))
        self.narrow = copy_linear(layer.ffn.fc2)

    def forward(self, x):
        active, plain = self.widen(self.norm(x)).chunk(2, -1)
        return x + self.narrow(functional.gelu(active) * plain)


class Recurrent(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        scale = 1 if bug == "embedding_not_scaled" else math.sqrt(WIDTH)
        self.table = nn.Embedding.from_pretrained(
            reference.embed_tokens.weight.detach() * scale, freeze=False
        )
        self.remember = nn.ModuleList(Remember(layer, bug) for layer in reference.layers)
        self.transform = nn.ModuleList(Transform(layer) for layer in reference.layers)
        self.predict = linear(reference.output_projection.weight * reference.layer_norm.weight)

    def forward(self, tokens):
        x = self.table(tokens)
        for remember, transform in zip(self.remember, self.transform, strict=True):
            x = transform(remember(x))
        return self.predict(functional.rms_norm(x, (WIDTH,), eps=EPS))


def make_port(reference, bug):
    port = Recurrent(reference, bug)
    if bug == "decays_reversed":
        port.remember[1].scan.decays.reverse()
    if bug == "sigmoid_gate":
        port.remember[1].activation = torch.sigmoid
    if bug == "read_before_update":
        port.remember[2].scan.read_first = True
    if bug == "centred_head_norm":
        port.remember[2].head_norm.centred = True
    if bug == "one_percent":
        scale_output(port.remember[1].emit, 1.01)
    if bug == "one_channel":
        scale_channel(port.transform[0].widen, 130, 1.3)
    return port.eval()


PORT = Port(
    "retnet",
    lambda: seeded(Reference, 907),
    make_port,
    lambda: [torch.randint(VOCABULARY, (2, 20), generator=generator(1907))],
    {
        "embedding_not_scaled": Bug("table", "The square root of the width is not folded in."),
        "usual_rotary_rates": Bug("remember.0.spin", "The rates' exponents stop short of one."),
        "one_channel": Bug("transform.0.widen", "Output channel 130 is 30% too large."),
        "decays_reversed": Bug("remember.1.scan", "The heads' decays are in reverse order."),
        "sigmoid_gate": Bug("remember.1", "The gate is a sigmoid, not SiLU."),
        "one_percent": Bug("remember.1.emit", "The output is 1% too large."),
        "read_before_update": Bug("remember.2.scan", "A token does not see itself."),
        "centred_head_norm": Bug("remember.2.head_norm", "The norm subtracts the mean."),
    },
)
