"""ModernBERT, ported with split projections, folded norm gains and the batch flattened."""

import math

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_embedding,
    copy_layer_norm,
    copy_linear,
    generator,
    linear,
    scale_channel,
    scale_output,
    seeded,
)

VOCABULARY, WIDTH, HIDDEN, HEADS, HEAD, WINDOW, PAD = 130, 64, 96, 4, 16, 8, 0
GLOBAL_EVERY, GLOBAL_THETA, LOCAL_THETA = 3, 160000.0, 10000.0


def layer_norm():
    return nn.LayerNorm(WIDTH, bias=False)


class Embeddings(nn.Module):
    def __init__(self):
        super().__init__()
        self.tok_embeddings = nn.Embedding(VOCABULARY, WIDTH)
        self.norm = layer_norm()

    def forward(self, tokens):
        return self.norm(self.tok_embeddings(tokens))


class Attention(nn.Module):
    def __init__(self, local):
        super().__init__()
        self.Wqkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.Wo = nn.Linear(WIDTH, WIDTH, bias=False)
        self.local = local

    def forward(self, x, padding):
        query, key, value = self.Wqkv(x).unflatten(-1, (3, HEADS, HEAD)).permute(2, 0, 3, 1, 4)
        places = torch.arange(x.shape[1])
        theta = LOCAL_THETA if self.local else GLOBAL_THETA
        angles = (places[:, None] / theta ** (torch.arange(0, HEAD, 2) / HEAD)).repeat(1, 2)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)

        def rotate(heads):
            first, second = heads.chunk(2, -1)
            return heads * cos + torch.cat((-second, first), -1) * sin

        blocked = padding[:, None, None]
        if self.local:
            blocked = blocked | ((places[:, None] - places).abs() > WINDOW // 2)
        scores = (rotate(query) @ rotate(key).mT * HEAD**-0.5).masked_fill(blocked, -math.inf)
        return self.Wo((scores.softmax(-1) @ value).transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.Wi = nn.Linear(WIDTH, 2 * HIDDEN, bias=False)
        self.act = nn.GELU()
        self.Wo = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x):
        hidden, gate = self.Wi(x).chunk(2, -1)
        return self.Wo(self.act(hidden) * gate)


class EncoderLayer(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.attn_norm = layer_norm() if index else nn.Identity()
        self.attn = Attention(local=index % GLOBAL_EVERY != 0)
        self.mlp_norm = layer_norm()
        self.mlp = FeedForward()

    def forward(self, x, padding):
        x = x + self.attn(self.attn_norm(x), padding)
        return x + self.mlp(self.mlp_norm(x))


class PredictionHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(WIDTH, WIDTH, bias=False)
        self.act = nn.GELU()
        self.norm = layer_norm()

    def forward(self, x):
        return self.norm(self.act(self.dense(x)))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.embeddings = Embeddings()
        self.layers = nn.ModuleList(EncoderLayer(index) for index in range(4))
        self.final_norm = layer_norm()
        self.head = PredictionHead()
        self.decoder = nn.Linear(WIDTH, VOCABULARY)
        self.decoder.weight = self.embeddings.tok_embeddings.weight

    def forward(self, tokens):
        x = self.embeddings(tokens)
        for layer in self.layers:
            x = layer(x, tokens == PAD)
        return self.decoder(self.head(self.final_norm(x)))


def whiten(x):
    return functional.layer_norm(x, (WIDTH,))


class Positions(nn.Module):
    """Rotates (batch, head, time, size) tensors by their positions."""

    def __init__(self, theta):
        super().__init__()
        self.theta = theta

    def forward(self, x):
        rates = self.theta ** (-torch.arange(0, HEAD, 2) / HEAD)
        angles = torch.outer(torch.arange(x.shape[2]), rates)
        cos, sin = angles.cos(), angles.sin()
        first, second = x.float().chunk(2, -1)
        return torch.cat((first * cos - second * sin, second * cos + first * sin), -1).to(x.dtype)


class Context(nn.Module):
    """Masked attention between rows that hold a whole batch."""

    def __init__(self, local):
        super().__init__()
        self.positions = Positions(LOCAL_THETA if local else GLOBAL_THETA)
        self.reach = WINDOW // 2 if local else math.inf

    def forward(self, query, key, value, real):
        query, key, value = (
            part.view(*real.shape, HEADS, HEAD).transpose(1, 2) for part in (query, key, value)
        )
        places = torch.arange(real.shape[1])
        visible = real[:, None, None] & ((places[:, None] - places).abs() <= self.reach)
        mixed = functional.scaled_dot_product_attention(
            self.positions(query), self.positions(key), value, visible
        )
        return mixed.transpose(1, 2).reshape(-1, WIDTH)


class Talk(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        weight = source.attn.Wqkv.weight * (source.attn_norm.weight if index else 1)
        self.query, self.key, self.value = map(linear, weight.chunk(3))
        self.context = Context(source.attn.local)
        self.output = copy_linear(source.attn.Wo)
        self.normed = index > 0 or bug == "first_layer_normed"

    def forward(self, x, real):
        x = whiten(x) if self.normed else x
        return self.output(self.context(self.query(x), self.key(x), self.value(x), real))


class Think(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        active, gate = source.mlp.Wi.weight.chunk(2)
        gain = source.mlp_norm.weight
        self.active = linear(active * gain)
        self.gate = linear(
            gate if bug == "gain_not_folded_into_gate" and index == 2 else gate * gain
        )
        self.output = copy_linear(source.mlp.Wo)
        self.swapped = bug == "activation_on_gate" and index == 3

    def forward(self, x):
        x = whiten(x)
        active, gate = self.active(x), self.gate(x)
        if self.swapped:
            active, gate = gate, active
        return self.output(functional.gelu(active) * gate)


class Guess(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        self.transform = linear(source.head.dense.weight * source.final_norm.weight)
        self.words = linear(source.decoder.weight * source.head.norm.weight, source.decoder.bias)
        self.norm_first = bug == "norm_before_activation"

    def forward(self, x):
        x = self.transform(whiten(x))
        x = functional.gelu(whiten(x)) if self.norm_first else whiten(functional.gelu(x))
        return self.words(x)


class Rows(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        source, layers = reference.embeddings, list(enumerate(reference.layers))
        self.start = nn.Sequential(
            copy_embedding(source.tok_embeddings), copy_layer_norm(source.norm)
        )
        self.talk = nn.ModuleList(Talk(layer, index, bug) for index, layer in layers)
        self.think = nn.ModuleList(Think(layer, index, bug) for index, layer in layers)
        self.guess = Guess(reference, bug)

    def forward(self, tokens):
        x = self.start(tokens.flatten())
        for talk, think in zip(self.talk, self.think, strict=True):
            x = x + talk(x, tokens != PAD)
            x = x + think(x)
        return self.guess(x).unflatten(0, tokens.shape)


def make_port(reference, bug):
    port = Rows(reference, bug)
    if bug == "window_not_halved":
        port.talk[1].context.reach = port.talk[2].context.reach = WINDOW
    if bug == "local_theta_in_global_layer":
        port.talk[3].context.positions.theta = LOCAL_THETA
    if bug == "one_percent":
        scale_output(port.talk[2].key, 1.01)
    if bug == "one_channel":
        scale_channel(port.think[0].output, 33, 1.3)
    return port.eval()


def make_inputs():
    tokens = torch.randint(1, VOCABULARY, (2, 22), generator=generator(407))
    tokens[0, 19:] = PAD
    return [tokens]


PORT = Port(
    "modernbert",
    lambda: seeded(Reference, 307),
    make_port,
    make_inputs,
    {
        "first_layer_normed": Bug("talk.0", "The first layer norms its input like the others."),
        "one_channel": Bug("think.0.output", "Output channel 33 is 30% too large."),
        "window_not_halved": Bug("talk.1.context", "The whole window is used on each side."),
        "one_percent": Bug("talk.2.key", "The output is 1% too large."),
        "gain_not_folded_into_gate": Bug("think.2.gate", "The norm's gain is not folded in."),
        "local_theta_in_global_layer": Bug("talk.3.context.positions", "It has the local base."),
        "activation_on_gate": Bug("think.3", "GELU is applied to the other half."),
        "norm_before_activation": Bug("guess", "The head's norm comes before its activation."),
    },
)
