"""A CANINE whose port has one hash table, linear layers for convolutions and batched chunks."""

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

WIDTH, HEADS, HIDDEN, BUCKETS, RATE, CHUNK, KERNEL, EPS = 48, 4, 96, 64, 4, 8, 4, 1e-12
PRIMES = (31, 43, 59, 61)


class Embeddings(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hash_embedders = nn.ModuleList(
            nn.Embedding(BUCKETS, WIDTH // len(PRIMES)) for _ in PRIMES
        )
        self.char_position_embeddings = nn.Embedding(BUCKETS, WIDTH)
        self.LayerNorm = nn.LayerNorm(WIDTH, EPS)

    def forward(self, codes: Tensor) -> Tensor:
        shards = [
            table((codes + 1) * prime % BUCKETS)
            for table, prime in zip(self.hash_embedders, PRIMES, strict=True)
        ]
        positions = self.char_position_embeddings(torch.arange(codes.shape[1]))
        return self.LayerNorm(torch.cat(shards, -1) + positions)


class SelfAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (
            layer(x).unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        return ((q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v).transpose(1, 2).flatten(2)


class Layer(nn.Module):
    def __init__(self, local: bool = False) -> None:
        super().__init__()
        self.attention, self.attention_output = SelfAttention(), Output(WIDTH, WIDTH, EPS)
        self.intermediate, self.output = Intermediate(WIDTH, HIDDEN), Output(HIDDEN, WIDTH, EPS)
        self.local = local

    def forward(self, x: Tensor) -> Tensor:
        chunks = x.split(CHUNK, 1) if self.local else [x]
        x = self.attention_output(torch.cat([self.attention(chunk) for chunk in chunks], 1), x)
        return self.output(self.intermediate(x), x)


class CharactersToMolecules(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv, self.activation = nn.Conv1d(WIDTH, WIDTH, RATE, RATE), nn.GELU()
        self.LayerNorm = nn.LayerNorm(WIDTH, EPS)

    def forward(self, x: Tensor) -> Tensor:
        molecules = self.activation(self.conv(x.mT).mT)
        return self.LayerNorm(torch.cat([x[:, :1], molecules[:, :-1]], 1))


class ConvProjection(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv, self.activation = nn.Conv1d(2 * WIDTH, WIDTH, KERNEL), nn.GELU()
        self.LayerNorm = nn.LayerNorm(WIDTH, EPS)

    def forward(self, x: Tensor) -> Tensor:
        return self.LayerNorm(self.activation(self.conv(functional.pad(x.mT, (1, 2))).mT))


class Reference(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.char_embeddings, self.initial_char_encoder = Embeddings(), Layer(local=True)
        self.chars_to_molecules = CharactersToMolecules()
        self.encoder = nn.Sequential(Layer(), Layer())
        self.projection, self.final_char_encoder = ConvProjection(), Layer()

    def forward(self, codes: Tensor) -> Tensor:
        characters = self.initial_char_encoder(self.char_embeddings(codes))
        molecules = self.encoder(self.chars_to_molecules(characters))
        repeated = torch.cat([molecules[:, 1:], molecules[:, -1:]], 1).repeat_interleave(RATE, 1)
        return self.final_char_encoder(self.projection(torch.cat([characters, repeated], -1)))


class Hashed(nn.Module):
    def __init__(self, source: Embeddings, bug: str | None) -> None:
        super().__init__()
        self.table = own(torch.cat([shard.weight for shard in source.hash_embedders]))
        self.places = own(source.char_position_embeddings.weight)
        self.offset = 0 if bug == "hash_without_offset" else 1

    def forward(self, codes: Tensor) -> Tensor:
        rows = (codes[..., None] + self.offset) * torch.tensor(PRIMES) % BUCKETS
        shards = self.table[rows + BUCKETS * torch.arange(len(PRIMES))]
        return shards.flatten(2) + self.places[: codes.shape[1]]


class Attend(nn.Module):
    """Attention within spans, which become a batch axis. Its scale is folded into the queries."""

    def __init__(self, source: Layer) -> None:
        super().__init__()
        query, key, value = source.attention.children()
        scale = (WIDTH // HEADS) ** -0.5
        self.queries = linear(query.weight * scale, query.bias * scale)
        self.pairs = linear(
            torch.cat([key.weight, value.weight]), torch.cat([key.bias, value.bias])
        )
        self.out = copy_linear(source.attention_output.dense)
        self.span = CHUNK if source.local else None

    def forward(self, x: Tensor) -> Tensor:
        shape = (-1, self.span or x.shape[1], HEADS, WIDTH // HEADS)
        q, k, v = (part.reshape(shape) for part in (self.queries(x), *self.pairs(x).chunk(2, -1)))
        weights = torch.einsum("bihd,bjhd->bhij", q, k).softmax(-1)
        return self.out(torch.einsum("bhij,bjhd->bihd", weights, v).reshape(x.shape))


class Block(nn.Module):
    def __init__(self, source: Layer) -> None:
        super().__init__()
        self.attend, self.norm1 = Attend(source), copy_layer_norm(source.attention_output.LayerNorm)
        self.widen = copy_linear(source.intermediate.dense)
        self.narrow = copy_linear(source.output.dense)
        self.norm2 = copy_layer_norm(source.output.LayerNorm)

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm1(x + self.attend(x))
        return self.norm2(x + self.narrow(functional.gelu(self.widen(x))))


class Shorten(nn.Module):
    def __init__(self, source: CharactersToMolecules, bug: str | None) -> None:
        super().__init__()
        kernel = source.conv.weight if bug == "kernel_not_permuted" else source.conv.weight.mT
        self.merge = linear(kernel.flatten(1), source.conv.bias)
        self.norm = copy_layer_norm(source.LayerNorm)

    def forward(self, x: Tensor) -> Tensor:
        groups = x[:, :-RATE].reshape(len(x), -1, RATE * WIDTH)
        return self.norm(torch.cat([x[:, :1], functional.gelu(self.merge(groups))], 1))


class Lengthen(nn.Module):
    def __init__(self, source: ConvProjection, bug: str | None) -> None:
        super().__init__()
        self.blend = linear(source.conv.weight.flatten(1), source.conv.bias)
        self.norm = copy_layer_norm(source.LayerNorm)
        self.margins = (2, 1) if bug == "padding_on_wrong_side" else (1, 2)

    def forward(self, characters: Tensor, molecules: Tensor) -> Tensor:
        owners = (torch.arange(characters.shape[1]) // RATE + 1).clamp(max=molecules.shape[1] - 1)
        x = functional.pad(torch.cat([characters, molecules[:, owners]], -1), (0, 0, *self.margins))
        return self.norm(functional.gelu(self.blend(x.unfold(1, KERNEL, 1).flatten(2))))


class Hourglass(nn.Module):
    def __init__(self, reference: Reference, bug: str | None) -> None:
        super().__init__()
        self.hashed = Hashed(reference.char_embeddings, bug)
        self.hashed_norm = copy_layer_norm(reference.char_embeddings.LayerNorm)
        self.near = Block(reference.initial_char_encoder)
        self.shorten = Shorten(reference.chars_to_molecules, bug)
        self.deep = nn.Sequential(*map(Block, reference.encoder))
        self.lengthen = Lengthen(reference.projection, bug)
        self.last = Block(reference.final_char_encoder)
        self.early_skip = bug == "skip_from_embeddings"

    def forward(self, codes: Tensor) -> Tensor:
        embedded = self.hashed_norm(self.hashed(codes))
        characters = self.near(embedded)
        molecules = self.deep(self.shorten(characters))
        return self.last(self.lengthen(embedded if self.early_skip else characters, molecules))


def make_port(reference: Reference, bug: str | None) -> nn.Module:
    port = Hourglass(reference, bug)
    if bug == "default_eps":
        port.hashed_norm.eps = 1e-3
    if bug == "chunks_too_long":
        port.near.attend.span = 2 * CHUNK
    if bug == "query_bias_not_scaled":
        port.last.attend.queries.bias = own(reference.final_char_encoder.attention.query.bias)
    if bug == "norm_shift_not_loaded":
        port.deep[1].norm1.bias = own(torch.zeros(WIDTH))
    return port.eval()


PORT = Port(
    "canine",
    lambda: seeded(Reference, 13201),
    make_port,
    lambda: [torch.randint(32, 1200, (2, 32), generator=generator(14201))],
    {
        "hash_without_offset": Bug("hashed", "Code points are hashed without adding one."),
        "default_eps": Bug("hashed_norm", "The eps is Keras's 1e-3, not 1e-12."),
        "chunks_too_long": Bug("near.attend", "Local attention spans 16 characters, not 8."),
        "kernel_not_permuted": Bug(
            "shorten.merge", "The kernel is flattened by channel, and the input by position."
        ),
        "norm_shift_not_loaded": Bug("deep.1.norm1", "The bias is left at zero."),
        "skip_from_embeddings": Bug("", "The skip starts before the local block, not after it."),
        "padding_on_wrong_side": Bug("lengthen", "The padding is (2, 1), not (1, 2)."),
        "query_bias_not_scaled": Bug(
            "last.attend.queries", "The scale is folded into the weight but not the bias."
        ),
    },
)
