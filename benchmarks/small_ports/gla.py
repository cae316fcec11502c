"""A gated linear attention model whose port works in chunks where the reference takes steps."""

import torch
from torch import Tensor, nn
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

WIDTH, KEYS, HEADS, RANK, HIDDEN, VOCABULARY = 64, 32, 4, 8, 128, 90
CHUNK, TEMPERATURE, EPS = 8, 16, 1e-6


class GatedLinearAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q_proj, self.k_proj = (nn.Linear(WIDTH, KEYS, bias=False) for _ in range(2))
        self.v_proj, self.g_proj, self.o_proj = (
            nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3)
        )
        self.gk_proj = nn.Sequential(nn.Linear(WIDTH, RANK, bias=False), nn.Linear(RANK, KEYS))
        self.g_norm, self.gate_fn = nn.RMSNorm(WIDTH // HEADS, EPS), nn.SiLU()

    def forward(self, x: Tensor) -> Tensor:
        q, k, v, gk = (
            layer(x).unflatten(-1, (HEADS, -1)).float()
            for layer in (self.q_proj, self.k_proj, self.v_proj, self.gk_proj)
        )
        q, decay = q * q.shape[-1] ** -0.5, (functional.logsigmoid(gk) / TEMPERATURE).exp()
        state, outputs = q.new_zeros(len(x), HEADS, k.shape[-1], v.shape[-1]), []
        for t in range(x.shape[1]):
            state = state * decay[:, t, :, :, None] + k[:, t, :, :, None] * v[:, t, :, None]
            outputs.append((q[:, t, :, :, None] * state).sum(2))
        normed = self.g_norm(torch.stack(outputs, 1).to(x.dtype)).flatten(2)
        return self.o_proj(normed * self.gate_fn(self.g_proj(x)))


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attn_norm, self.attn = nn.RMSNorm(WIDTH, EPS), GatedLinearAttention()
        self.mlp_norm, self.mlp = nn.RMSNorm(WIDTH, EPS), FeedForward(WIDTH, HIDDEN)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.attn_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class Reference(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embeddings = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.Sequential(*(Layer() for _ in range(3)))
        self.norm, self.lm_head = nn.RMSNorm(WIDTH, EPS), nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.lm_head(self.norm(self.layers(self.embeddings(tokens))))


class Norm(nn.Module):
    def __init__(self, source: nn.RMSNorm) -> None:
        super().__init__()
        self.gain = own(source.weight)

    def forward(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x.float(), (WIDTH,), self.gain.float(), EPS).to(x.dtype)


class Forget(nn.Module):
    """Gives the logarithm of the decay. The two low-rank factors are multiplied out."""

    def __init__(self, source: GatedLinearAttention) -> None:
        super().__init__()
        down, up = source.gk_proj
        self.logit, self.temperature = linear(up.weight @ down.weight, up.bias), TEMPERATURE

    def forward(self, x: Tensor) -> Tensor:
        return -functional.softplus(-self.logit(x)) / self.temperature


class Scan(nn.Module):
    """Attention inside each chunk, plus a state that is carried between chunks."""

    def __init__(self) -> None:
        super().__init__()
        self.diagonal, self.state_decays = 0, True

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor, fade: Tensor) -> Tensor:
        parts = (
            part.float().unflatten(-1, (HEADS, -1)).transpose(1, 2).split(CHUNK, 2)
            for part in (queries, keys, values, fade)
        )
        state, outputs = torch.zeros(len(queries), HEADS, KEYS // HEADS, WIDTH // HEADS), []
        for q, k, v, logs in zip(*parts, strict=True):
            kept = logs.cumsum(2).exp()
            q, k, whole = q * kept * (KEYS // HEADS) ** -0.5, k / kept, kept[:, :, -1:]
            outputs.append(q @ state + (q @ k.mT).tril(self.diagonal) @ v)
            state = (state * whole.mT if self.state_decays else state) + (k * whole).mT @ v
        return torch.cat(outputs, 2).transpose(1, 2).flatten(2).to(values.dtype)


class GatedNorm(nn.Module):
    """Normalises each head and gates it. The gain is folded into the next layer."""

    def __init__(self) -> None:
        super().__init__()
        self.gate_first = False

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        x, gate = (part.unflatten(-1, (HEADS, -1)) for part in (x, functional.silu(gate)))
        if self.gate_first:
            return functional.rms_norm(x * gate, x.shape[-1:], eps=EPS).flatten(2)
        return (functional.rms_norm(x, x.shape[-1:], eps=EPS) * gate).flatten(2)


class Memory(nn.Module):
    def __init__(self, source: GatedLinearAttention, bug: str | None) -> None:
        super().__init__()
        parts = (source.q_proj, source.k_proj, source.v_proj, source.g_proj)
        self.project = linear(torch.cat([part.weight for part in parts]))
        self.forget, self.scan, self.gated_norm = Forget(source), Scan(), GatedNorm()
        gain = source.g_norm.weight
        gain = gain.repeat_interleave(HEADS) if bug == "gain_not_tiled" else gain.repeat(HEADS)
        self.out, self.swapped = linear(source.o_proj.weight * gain), False

    def forward(self, x: Tensor) -> Tensor:
        q, k, v, gate = self.project(x).split([KEYS, KEYS, WIDTH, WIDTH], -1)
        if self.swapped:
            q, k = k, q
        return self.out(self.gated_norm(self.scan(q, k, v, self.forget(x)), gate))


class Block(nn.Module):
    def __init__(self, source: Layer, bug: str | None) -> None:
        super().__init__()
        self.memory_norm, self.memory = Norm(source.attn_norm), Memory(source.attn, bug)
        self.dense_norm = Norm(source.mlp_norm)
        self.rise = linear(torch.cat([source.mlp.gate_proj.weight, source.mlp.up_proj.weight]))
        self.fall = copy_linear(source.mlp.down_proj)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.memory(self.memory_norm(x))
        gate, up = self.rise(self.dense_norm(x)).chunk(2, -1)
        return x + self.fall(functional.silu(gate) * up)


class Chunked(nn.Module):
    def __init__(self, reference: Reference, bug: str | None) -> None:
        super().__init__()
        self.table = copy_embedding(reference.embeddings)
        self.tower = nn.Sequential(*(Block(layer, bug) for layer in reference.layers))
        self.last_norm, self.logits = Norm(reference.norm), copy_linear(reference.lm_head)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.logits(self.last_norm(self.tower(self.table(tokens))))


def make_port(reference: Reference, bug: str | None) -> nn.Module:
    port = Chunked(reference, bug)
    first, second, third = (block.memory for block in port.tower)
    for memory in (first, second, third):
        if bug == "decay_bias_lost":
            memory.forget.logit.bias = None
        if bug == "state_not_decayed":
            memory.scan.state_decays = False
    if bug == "wrong_temperature":
        second.forget.temperature = RANK
    if bug == "gate_before_norm":
        second.gated_norm.gate_first = True
    if bug == "gain_not_loaded":
        port.tower[1].dense_norm.gain = own(torch.ones(WIDTH))
    if bug == "own_token_masked":
        third.scan.diagonal = -1
    if bug == "queries_and_keys_swapped":
        third.swapped = True
    return port.eval()


PORT = Port(
    "gla",
    lambda: seeded(Reference, 13601),
    make_port,
    lambda: [torch.randint(VOCABULARY, (2, 28), generator=generator(14601))],
    {
        "decay_bias_lost": Bug("tower.0.memory.forget.logit", "The merged factors have no bias."),
        "state_not_decayed": Bug(
            "tower.0.memory.scan", "The old state does not decay between chunks."
        ),
        "gain_not_tiled": Bug(
            "tower.0.memory.out", "The folded gain is repeated by element, not once for each head."
        ),
        "wrong_temperature": Bug("tower.1.memory.forget", "The log decay is divided by 8, not 16."),
        "gate_before_norm": Bug("tower.1.memory.gated_norm", "The gate comes before the norm."),
        "gain_not_loaded": Bug("tower.1.dense_norm", "The gain is left at one."),
        "own_token_masked": Bug(
            "tower.2.memory.scan", "The mask in a chunk leaves out the diagonal."
        ),
        "queries_and_keys_swapped": Bug(
            "tower.2.memory", "The scan gets keys as queries and queries as keys."
        ),
    },
)
