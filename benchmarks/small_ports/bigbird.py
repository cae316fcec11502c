"""A BigBird encoder whose port gathers blocks of keys where the reference masks all the scores."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.small_ports.layers import Intermediate, Output
from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_layer_norm,
    copy_linear,
    generator,
    linear,
    own,
    seeded,
)

WIDTH, HEADS, HEAD_SIZE, HIDDEN, VOCABULARY = 48, 3, 16, 96, 120
BLOCK, BLOCKS, EPS = 4, 10, 1e-12
LENGTH = BLOCK * BLOCKS


def random_blocks(seed: int) -> Tensor:
    """For each head and inner block, two more inner blocks, outside its window, that it sees."""
    inner = torch.arange(1, BLOCKS - 1)
    draws = torch.rand(HEADS, len(inner), len(inner), generator=generator(seed))
    return inner[draws.masked_fill((inner[:, None] - inner).abs() <= 1, -1).topk(2).indices]


class Embeddings(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.word_embeddings = nn.Embedding(VOCABULARY, WIDTH)
        self.position_embeddings = nn.Embedding(64, WIDTH)
        self.token_type_embeddings = nn.Embedding(2, WIDTH)
        self.LayerNorm = nn.LayerNorm(WIDTH, EPS)

    def forward(self, tokens: Tensor, segments: Tensor) -> Tensor:
        x = self.word_embeddings(tokens) * WIDTH**0.5 + self.token_type_embeddings(segments)
        return self.LayerNorm(x + self.position_embeddings(torch.arange(LENGTH)))


class SelfAttention(nn.Module):
    def __init__(self, seed: int) -> None:
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        blocks = torch.arange(BLOCKS)
        seen = ((blocks[:, None] - blocks).abs() <= 1).repeat(HEADS, 1, 1)
        seen[:, [0, -1]] = True
        seen[:, :, [0, -1]] = True
        seen[:, 1:-1].scatter_(2, random_blocks(seed), True)
        self.register_buffer("seen", seen.repeat_interleave(BLOCK, 1).repeat_interleave(BLOCK, 2))

    def forward(self, x: Tensor, real: Tensor) -> Tensor:
        q, k, v = (
            layer(x).unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        scores = (q @ k.mT / HEAD_SIZE**0.5).masked_fill(~(self.seen & real[:, None, None]), -1e4)
        return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)


class Layer(nn.Module):
    def __init__(self, seed: int) -> None:
        super().__init__()
        self.attention, self.attention_output = SelfAttention(seed), Output(WIDTH, WIDTH, EPS)
        self.intermediate, self.output = Intermediate(WIDTH, HIDDEN), Output(HIDDEN, WIDTH, EPS)
        self.intermediate.intermediate_act_fn = nn.GELU("tanh")

    def forward(self, x: Tensor, real: Tensor) -> Tensor:
        x = self.attention_output(self.attention(x, real), x)
        return self.output(self.intermediate(x), x)


class Reference(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embeddings = Embeddings()
        self.layer = nn.ModuleList(Layer(seed) for seed in range(3))

    def forward(self, tokens: Tensor, segments: Tensor) -> Tensor:
        x = self.embeddings(tokens, segments)
        for layer in self.layer:
            x = layer(x, tokens != 0)
        return x


class Lookup(nn.Module):
    """Sums the three embeddings. The scale of the words is folded into their table."""

    def __init__(self, source: Embeddings, bug: str | None) -> None:
        super().__init__()
        self.words = own(source.word_embeddings.weight * WIDTH**0.5)
        self.places = own(source.position_embeddings.weight)
        self.segments = own(source.token_type_embeddings.weight)
        self.one_segment = bug == "segments_ignored"

    def forward(self, tokens: Tensor, segments: Tensor) -> Tensor:
        segment = self.segments[0] if self.one_segment else self.segments[segments]
        return self.words[tokens] + self.places[:LENGTH] + segment


class SparseMix(nn.Module):
    """The outer blocks attend to everything, and each inner block to seven gathered blocks."""

    def __init__(self, index: int, bug: str | None) -> None:
        super().__init__()
        seed = 0 if bug == "same_random_blocks" else index
        inner = torch.arange(1, BLOCKS - 1)[:, None]
        ends = torch.tensor([0, BLOCKS - 1]).expand(len(inner), 2)
        fixed = torch.cat([ends, inner + torch.arange(-1, 2)], 1)
        plan = torch.cat([fixed.expand(HEADS, -1, -1), random_blocks(seed)], 2)
        counted = torch.ones_like(plan, dtype=torch.bool)
        if bug != "global_blocks_twice":  # The first and last windows overlap a global block.
            counted[:, 0, 2] = counted[:, -1, 4] = False
        self.register_buffer("keys", (plan[..., None] * BLOCK + torch.arange(BLOCK)).flatten(2))
        self.register_buffer("counted", counted.repeat_interleave(BLOCK, 2))
        self.outer_masked = not (bug == "global_rows_see_padding" and index == 2)

    def forward(self, packed: Tensor, real: Tensor) -> Tensor:
        q, k, v = packed.unflatten(-1, (3, HEADS, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        q, heads = q.unflatten(2, (BLOCKS, BLOCK)), torch.arange(HEADS)[:, None, None]
        outer = functional.scaled_dot_product_attention(
            q[:, :, [0, -1]].flatten(2, 3), k, v, real[:, None, None] if self.outer_masked else None
        )
        scores = q[:, :, 1:-1] @ k[:, heads, self.keys].mT * HEAD_SIZE**-0.5
        allowed = (real[:, self.keys] & self.counted).unsqueeze(3)
        inner = scores.masked_fill(~allowed, -torch.inf).softmax(-1) @ v[:, heads, self.keys]
        mixed = torch.cat([outer[:, :, :BLOCK], inner.flatten(2, 3), outer[:, :, BLOCK:]], 2)
        return mixed.transpose(1, 2).flatten(2)


class Stage(nn.Module):
    def __init__(self, source: Layer, index: int, bug: str | None) -> None:
        super().__init__()
        parts = (source.attention.query, source.attention.key, source.attention.value)
        self.project = linear(
            torch.cat([part.weight for part in parts]), torch.cat([part.bias for part in parts])
        )
        self.mix, self.merge = SparseMix(index, bug), copy_linear(source.attention_output.dense)
        self.mixed_norm = copy_layer_norm(source.attention_output.LayerNorm)
        self.dense = nn.Sequential(
            copy_linear(source.intermediate.dense),
            nn.GELU("tanh"),
            copy_linear(source.output.dense),
        )
        self.dense_norm = copy_layer_norm(source.output.LayerNorm)
        self.early_residual = bug == "residual_before_norm" and index == 1

    def forward(self, x: Tensor, real: Tensor) -> Tensor:
        total = x + self.merge(self.mix(self.project(x), real))
        x = self.mixed_norm(total)
        return self.dense_norm(self.dense(x) + (total if self.early_residual else x))


class Sparse(nn.Module):
    def __init__(self, reference: Reference, bug: str | None) -> None:
        super().__init__()
        self.lookup = Lookup(reference.embeddings, bug)
        self.first_norm = copy_layer_norm(reference.embeddings.LayerNorm)
        self.stages = nn.ModuleList(Stage(layer, i, bug) for i, layer in enumerate(reference.layer))

    def forward(self, tokens: Tensor, segments: Tensor) -> Tensor:
        x, real = self.first_norm(self.lookup(tokens, segments)), tokens > 0
        for stage in self.stages:
            x = stage(x, real)
        return x


@torch.no_grad()
def make_port(reference: Reference, bug: str | None) -> nn.Module:
    port = Sparse(reference, bug)
    if bug == "value_bias_lost":
        port.stages[1].project.bias[2 * WIDTH :] = 0
    if bug == "transposed_merge":
        port.stages[2].merge.weight = own(port.stages[2].merge.weight.T)
    if bug == "silu_for_gelu":
        for stage in port.stages:
            stage.dense[1] = nn.SiLU()
    return port.eval()


def make_inputs() -> list[Tensor]:
    tokens = torch.randint(1, VOCABULARY, (2, LENGTH), generator=generator(14101))
    tokens[1, -6:] = 0
    return [tokens, (torch.arange(LENGTH) >= torch.tensor([[13], [22]])).long()]


PORT = Port(
    "bigbird",
    lambda: seeded(Reference, 13101),
    make_port,
    make_inputs,
    {
        "segments_ignored": Bug("lookup", "Every token gets the first segment's embedding."),
        "global_blocks_twice": Bug(
            "stages.0.mix", "A global block inside a window is counted twice."
        ),
        "silu_for_gelu": Bug("stages.0.dense.1", "The activations are SiLU, not GELU."),
        "value_bias_lost": Bug("stages.1.project", "The values' bias is zero."),
        "same_random_blocks": Bug(
            "stages.1.mix", "Every layer has the first layer's random blocks."
        ),
        "residual_before_norm": Bug(
            "stages.1", "The second residual is taken before the first norm."
        ),
        "global_rows_see_padding": Bug("stages.2.mix", "The global blocks attend to the padding."),
        "transposed_merge": Bug("stages.2.merge", "The square weight is transposed."),
    },
)
