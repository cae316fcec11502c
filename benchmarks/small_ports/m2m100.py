"""An M2M100 whose port puts time first and projects the source for all decoder layers at once."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_layer_norm,
    copy_linear,
    generator,
    linear,
    own,
    seeded,
)

WIDTH, HEADS, HEAD_SIZE, HIDDEN, VOCABULARY, DEPTH, PAD = 48, 4, 12, 96, 110, 2, 1


class SinusoidalPositions(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        half = WIDTH // 2
        angles = torch.arange(40)[:, None] * 1e4 ** -(torch.arange(half) / (half - 1))
        self.register_buffer("weights", torch.cat([angles.sin(), angles.cos()], 1))
        self.weights[PAD] = 0

    def forward(self, tokens: Tensor) -> Tensor:
        real = tokens != PAD
        return self.weights[real.cumsum(1) * real + PAD]


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.k_proj, self.v_proj = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.q_proj, self.out_proj = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor, context: Tensor, hidden: Tensor) -> Tensor:
        parts = (self.q_proj(x) * HEAD_SIZE**-0.5, self.k_proj(context), self.v_proj(context))
        q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
        weights = (q @ k.mT).masked_fill(hidden, -torch.inf).softmax(-1)
        return self.out_proj((weights @ v).transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, decodes: bool) -> None:
        super().__init__()
        self.self_attn_layer_norm, self.self_attn = nn.LayerNorm(WIDTH), Attention()
        if decodes:
            self.encoder_attn_layer_norm, self.encoder_attn = nn.LayerNorm(WIDTH), Attention()
        self.final_layer_norm, self.activation_fn = nn.LayerNorm(WIDTH), nn.ReLU()
        self.fc1, self.fc2 = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)

    def forward(
        self, x: Tensor, hidden: Tensor, memory: Tensor | None, padding: Tensor | None
    ) -> Tensor:
        normed = self.self_attn_layer_norm(x)
        x = x + self.self_attn(normed, normed, hidden)
        if memory is not None:
            x = x + self.encoder_attn(self.encoder_attn_layer_norm(x), memory, padding)
        return x + self.fc2(self.activation_fn(self.fc1(self.final_layer_norm(x))))


class Stack(nn.Module):
    def __init__(self, shared: nn.Embedding, decodes: bool) -> None:
        super().__init__()
        self.embed_tokens, self.embed_positions = shared, SinusoidalPositions()
        self.layers = nn.ModuleList(Layer(decodes) for _ in range(DEPTH))
        self.layer_norm = nn.LayerNorm(WIDTH)

    def forward(
        self,
        tokens: Tensor,
        hidden: Tensor,
        memory: Tensor | None = None,
        padding: Tensor | None = None,
    ) -> Tensor:
        x = self.embed_tokens(tokens) * WIDTH**0.5 + self.embed_positions(tokens)
        for layer in self.layers:
            x = layer(x, hidden, memory, padding)
        return self.layer_norm(x)


class Reference(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        shared = nn.Embedding(VOCABULARY, WIDTH)
        self.encoder, self.decoder = Stack(shared, False), Stack(shared, True)
        self.lm_head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.lm_head.weight = shared.weight

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        padding, length = (source == PAD)[:, None, None], target.shape[1]
        future = torch.ones(length, length, dtype=torch.bool).triu(1)
        return self.lm_head(self.decoder(target, future, self.encoder(source, padding), padding))


def stacked(*layers: nn.Linear) -> nn.Linear:
    return linear(
        torch.cat([layer.weight for layer in layers]), torch.cat([layer.bias for layer in layers])
    )


def attend(q: Tensor, k: Tensor, v: Tensor, allowed: Tensor) -> Tensor:
    """Attention between (time, batch, width) tensors."""
    q, k, v = (part.unflatten(-1, (HEADS, -1)).permute(1, 2, 0, 3) for part in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v, allowed).permute(2, 0, 1, 3).flatten(2)


class Embed(nn.Module):
    def __init__(self, source: Stack) -> None:
        super().__init__()
        self.table = own(source.embed_tokens.weight * WIDTH**0.5)
        self.first, self.steps = PAD + 1, WIDTH // 2 - 1

    def forward(self, tokens: Tensor) -> Tensor:
        rates = (torch.arange(WIDTH // 2) * -math.log(1e4) / self.steps).exp()
        angles = (torch.arange(len(tokens)) + self.first)[:, None, None] * rates
        waves = torch.cat([angles.sin(), angles.cos()], -1) * (tokens != PAD)[..., None]
        return self.table[tokens] + waves.to(self.table.dtype)


class LookAround(nn.Module):
    def __init__(self, source: Layer) -> None:
        super().__init__()
        attention, self.norm = source.self_attn, copy_layer_norm(source.self_attn_layer_norm)
        self.qkv = stacked(attention.q_proj, attention.k_proj, attention.v_proj)
        self.out = copy_linear(attention.out_proj)

    def forward(self, x: Tensor, allowed: Tensor) -> Tensor:
        return x + self.out(attend(*self.qkv(self.norm(x)).chunk(3, -1), allowed))


class LookBack(nn.Module):
    def __init__(self, source: Layer) -> None:
        super().__init__()
        self.norm = copy_layer_norm(source.encoder_attn_layer_norm)
        self.query = copy_linear(source.encoder_attn.q_proj)
        self.out, self.masked = copy_linear(source.encoder_attn.out_proj), True

    def forward(self, x: Tensor, pairs: Tensor, real: Tensor) -> Tensor:
        allowed = real if self.masked else torch.ones_like(real)
        return x + self.out(attend(self.query(self.norm(x)), *pairs.chunk(2, -1), allowed))


class Think(nn.Module):
    def __init__(self, source: Layer) -> None:
        super().__init__()
        self.norm = copy_layer_norm(source.final_layer_norm)
        self.up, self.down = copy_linear(source.fc1), copy_linear(source.fc2)
        self.activate, self.normed_residual = functional.relu, False

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        return (normed if self.normed_residual else x) + self.down(self.activate(self.up(normed)))


class Reader(nn.Module):
    def __init__(self, source: Stack) -> None:
        super().__init__()
        self.embed = Embed(source)
        self.around = nn.ModuleList(map(LookAround, source.layers))
        self.think = nn.ModuleList(map(Think, source.layers))
        self.norm = copy_layer_norm(source.layer_norm)

    def forward(self, tokens: Tensor, real: Tensor) -> Tensor:
        x = self.embed(tokens)
        for around, think in zip(self.around, self.think, strict=True):
            x = think(around(x, real))
        return self.norm(x)


class Writer(nn.Module):
    def __init__(self, source: Stack, bug: str | None) -> None:
        super().__init__()
        self.embed = Embed(source)
        self.around = nn.ModuleList(map(LookAround, source.layers))
        self.back = nn.ModuleList(map(LookBack, source.layers))
        self.think = nn.ModuleList(map(Think, source.layers))
        self.norm, self.ahead = copy_layer_norm(source.layer_norm), int(bug == "sees_next_token")

    def forward(self, tokens: Tensor, cache: Tensor, real: Tensor) -> Tensor:
        x = self.embed(tokens)
        past = torch.ones(len(x), len(x), dtype=torch.bool).tril(self.ahead)
        for i, pairs in enumerate(cache.chunk(DEPTH, -1)):
            x = self.think[i](self.back[i](self.around[i](x, past), pairs, real))
        return self.norm(x)


class Translate(nn.Module):
    def __init__(self, reference: Reference, bug: str | None) -> None:
        super().__init__()
        self.reader, self.writer = Reader(reference.encoder), Writer(reference.decoder, bug)
        pairs = [
            [layer.encoder_attn.k_proj, layer.encoder_attn.v_proj]
            for layer in reference.decoder.layers
        ]
        if bug == "keys_and_values_swapped":
            pairs[1].reverse()
        self.cache = stacked(*(layer for pair in pairs for layer in pair))
        self.score = copy_linear(reference.lm_head)

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        real = (source != PAD)[:, None, None]
        cache = self.cache(self.reader(source.T, real))
        return self.score(self.writer(target.T, cache, real).transpose(0, 1))


def make_port(reference: Reference, bug: str | None) -> nn.Module:
    port = Translate(reference, bug)
    if bug == "rates_of_the_paper":
        port.reader.embed.steps = port.writer.embed.steps = WIDTH // 2
    if bug == "positions_from_zero":
        port.writer.embed.first = 0
    if bug == "normed_residual":
        port.reader.think[1].normed_residual = True
    if bug == "gelu_in_decoder":
        for think in port.writer.think:
            think.activate = functional.gelu
    if bug == "source_padding_seen":
        port.writer.back[1].masked = False
    if bug == "wrong_final_norm":
        port.writer.norm = copy_layer_norm(reference.decoder.layers[-1].final_layer_norm)
    return port.eval()


def make_inputs() -> list[Tensor]:
    source = torch.randint(3, VOCABULARY, (2, 15), generator=generator(14301))
    source[0, -4:] = PAD
    return [source, torch.randint(3, VOCABULARY, (2, 11), generator=generator(14302))]


PORT = Port(
    "m2m100",
    lambda: seeded(Reference, 13301),
    make_port,
    make_inputs,
    {
        "rates_of_the_paper": Bug("reader.embed", "The rates' exponent is divided by 24, not 23."),
        "normed_residual": Bug("reader.think.1", "The residual is taken after the norm."),
        "keys_and_values_swapped": Bug("cache", "The second layer's keys and values are swapped."),
        "positions_from_zero": Bug("writer.embed", "Positions start at 0, not 2."),
        "sees_next_token": Bug("writer", "The causal mask lets each token see the next."),
        "gelu_in_decoder": Bug("writer.think.0", "The decoder uses GELU, not ReLU."),
        "source_padding_seen": Bug("writer.back.1", "The source's padding is not masked."),
        "wrong_final_norm": Bug("writer.norm", "It has the weights of the last layer's last norm."),
    },
)
