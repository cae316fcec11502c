"""An XGLM whose port folds each norm into the next layer and groups projections by head."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    generator,
    linear,
    own,
    seeded,
)

WIDTH, HEADS, HEAD_SIZE, HIDDEN, VOCABULARY, OFFSET = 64, 4, 16, 160, 130, 2


class ScaledEmbedding(nn.Embedding):
    def forward(self, tokens: Tensor) -> Tensor:
        return super().forward(tokens) * WIDTH**0.5


class SinusoidalPositions(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        rates = (torch.arange(WIDTH // 2) * -math.log(1e4) / (WIDTH // 2 - 1)).exp()
        angles = torch.arange(40)[:, None] * rates
        self.register_buffer("weights", torch.cat([angles.sin(), angles.cos()], 1))

    def forward(self, positions: Tensor) -> Tensor:
        return self.weights[positions + OFFSET]


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.k_proj, self.v_proj = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.q_proj, self.out_proj = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        parts = (self.q_proj(x) * HEAD_SIZE**-0.5, self.k_proj(x), self.v_proj(x))
        q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2).flatten(0, 1) for part in parts)
        mixed = torch.bmm((torch.bmm(q, k.mT) + mask).softmax(-1), v)
        return self.out_proj(mixed.unflatten(0, (-1, HEADS)).transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.self_attn, self.self_attn_layer_norm = Attention(), nn.LayerNorm(WIDTH)
        self.fc1, self.fc2 = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)
        self.activation_fn, self.final_layer_norm = nn.GELU(), nn.LayerNorm(WIDTH)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        x = x + self.self_attn(self.self_attn_layer_norm(x), mask)
        return x + self.fc2(self.activation_fn(self.fc1(self.final_layer_norm(x))))


class Reference(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed_tokens = ScaledEmbedding(VOCABULARY, WIDTH)
        self.embed_positions = SinusoidalPositions()
        self.layers = nn.ModuleList(Layer() for _ in range(3))
        self.layer_norm = nn.LayerNorm(WIDTH)
        self.lm_head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.lm_head.weight = self.embed_tokens.weight

    def forward(self, tokens: Tensor) -> Tensor:
        length = tokens.shape[1]
        x = self.embed_tokens(tokens) + self.embed_positions(torch.arange(length)[None])
        mask = x.new_full((length, length), -torch.inf).triu(1)
        for layer in self.layers:
            x = layer(x, mask)
        return self.lm_head(self.layer_norm(x))


class Affine(nn.Module):
    """A linear layer with an (inputs, outputs) kernel, and a norm's gain and shift folded in."""

    def __init__(
        self, weight: Tensor, bias: Tensor | float, norm: nn.LayerNorm | None = None
    ) -> None:
        super().__init__()
        if norm is not None:
            weight, bias = weight * norm.weight, bias + weight @ norm.bias
        self.kernel, self.shift = own(weight.T), own(bias)

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.kernel + self.shift


class Standardise(nn.Module):
    def __init__(self, correction: int = 0) -> None:
        super().__init__()
        self.correction = correction

    def forward(self, x: Tensor) -> Tensor:
        variance, mean = torch.var_mean(x.float(), -1, correction=self.correction, keepdim=True)
        return ((x - mean) * (variance + 1e-5).rsqrt()).to(x.dtype)


class Clock(nn.Module):
    def __init__(self, interleaved: bool) -> None:
        super().__init__()
        angles = torch.arange(OFFSET, 40)[:, None] * torch.logspace(0, -4, WIDTH // 2)
        waves = torch.stack([angles.sin(), angles.cos()], 2 if interleaved else 1)
        self.register_buffer("waves", waves.flatten(1))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.waves[: x.shape[1]]


class Heads(nn.Module):
    def __init__(self, source: Layer, index: int, bug: str | None) -> None:
        super().__init__()
        attention = source.self_attn
        parts = (attention.q_proj, attention.k_proj, attention.v_proj)
        axis = 0 if bug == "not_grouped_by_head" and index == 2 else 1
        weight = torch.stack([part.weight.view(HEADS, HEAD_SIZE, -1) for part in parts], axis)
        bias = torch.stack([part.bias.view(HEADS, HEAD_SIZE) for part in parts], axis)
        self.spread = Affine(weight.flatten(0, 2), bias.flatten(), source.self_attn_layer_norm)
        self.gather = Affine(attention.out_proj.weight, attention.out_proj.bias)
        self.scale = HEAD_SIZE**-0.5 / (index + 1 if bug == "scaled_by_depth" else 1)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.spread(x).unflatten(-1, (HEADS, 3, HEAD_SIZE)).permute(3, 0, 2, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=self.scale)
        return self.gather(mixed.transpose(1, 2).flatten(2))


class Sharded(nn.Module):
    """The feed-forward layers, cut in two along the hidden axis as for two devices."""

    def __init__(self, source: Layer, index: int, bug: str | None) -> None:
        super().__init__()
        pieces = zip(source.fc1.weight.chunk(2), source.fc1.bias.chunk(2), strict=True)
        self.ups = nn.ModuleList(Affine(*piece, source.final_layer_norm) for piece in pieces)
        self.downs = nn.ModuleList(linear(piece) for piece in source.fc2.weight.chunk(2, 1))
        self.shift = own(source.fc2.bias)
        self.shifts = 2 if bug == "bias_added_per_shard" and index == 1 else 1

    def forward(self, x: Tensor) -> Tensor:
        shards = zip(self.ups, self.downs, strict=True)
        return sum(down(functional.gelu(up(x))) for up, down in shards) + self.shifts * self.shift


class Block(nn.Module):
    def __init__(self, source: Layer, index: int, bug: str | None) -> None:
        super().__init__()
        correction = int(bug == "unbiased_variance")
        self.first, self.heads = Standardise(correction), Heads(source, index, bug)
        self.second, self.sharded = Standardise(correction), Sharded(source, index, bug)
        self.parallel = bug == "parallel_branches" and index == 2

    def forward(self, x: Tensor) -> Tensor:
        mixed = x + self.heads(self.first(x))
        return mixed + self.sharded(self.second(x if self.parallel else mixed))


class Folded(nn.Module):
    def __init__(self, reference: Reference, bug: str | None) -> None:
        super().__init__()
        self.words = nn.Embedding.from_pretrained(reference.embed_tokens.weight * WIDTH**0.5)
        self.clock = Clock(bug == "interleaved_waves")
        self.blocks = nn.Sequential(
            *(Block(layer, i, bug) for i, layer in enumerate(reference.layers))
        )
        self.last = Standardise(int(bug == "unbiased_variance"))
        tied = self.words if bug == "tied_to_scaled_table" else reference.lm_head
        self.logits = Affine(tied.weight, 0.0, reference.layer_norm)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.logits(self.last(self.blocks(self.clock(self.words(tokens)))))


@torch.no_grad()
def make_port(reference: Reference, bug: str | None) -> nn.Module:
    port = Folded(reference, bug)
    if bug == "shift_not_folded":
        port.blocks[0].sharded.ups[1].shift = own(reference.layers[0].fc1.bias[HIDDEN // 2 :])
    return port.eval()


PORT = Port(
    "xglm",
    lambda: seeded(Reference, 13501),
    make_port,
    lambda: [torch.randint(2, VOCABULARY, (2, 17), generator=generator(14501))],
    {
        "interleaved_waves": Bug("clock", "Sines and cosines alternate, and are not two halves."),
        "unbiased_variance": Bug("blocks.0.first", "Every norm divides by n - 1, not n."),
        "shift_not_folded": Bug("blocks.0.sharded.ups.1", "The norm's shift is not folded in."),
        "scaled_by_depth": Bug("blocks.1.heads", "Scores are also divided by the layer's number."),
        "bias_added_per_shard": Bug(
            "blocks.1.sharded", "The last bias is added once for each shard."
        ),
        "not_grouped_by_head": Bug(
            "blocks.2.heads.spread", "The outputs are all queries, keys and values in turn."
        ),
        "parallel_branches": Bug("blocks.2", "The feed-forward branch reads the block's input."),
        "tied_to_scaled_table": Bug(
            "logits", "It is tied to the table that has the scale folded in."
        ),
    },
)
