"""XLNet's content stream, whose port is batch-first and looks up relative scores by distance."""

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
    own,
    scale_channel,
    scale_output,
    seeded,
)

WORDS, WIDTH, HEADS, HEAD, LENGTH, EPS = 110, 48, 4, 12, 16, 1e-12


class RelativeAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o, self.r = (
            nn.Parameter(torch.empty(WIDTH, HEADS, HEAD)) for _ in range(5)
        )
        self.r_w_bias, self.r_r_bias, self.r_s_bias = (
            nn.Parameter(torch.empty(HEADS, HEAD)) for _ in range(3)
        )
        self.seg_embed = nn.Parameter(torch.empty(2, HEADS, HEAD))
        self.layer_norm = nn.LayerNorm(WIDTH, EPS)

    @staticmethod
    def shift(scores):
        batch, heads, length, span = scores.shape
        scores = scores.reshape(batch, heads, span, length)[:, :, 1:]
        return scores.reshape(batch, heads, length, span - 1)[..., :length]

    def forward(self, x, positions, segments, mask):
        query, key, value = (
            torch.einsum("ibh,hnd->ibnd", x, weight) for weight in (self.q, self.k, self.v)
        )
        relative = torch.einsum("ibh,hnd->ibnd", positions, self.r)
        content = torch.einsum("ibnd,jbnd->bnij", query + self.r_w_bias, key)
        position = self.shift(torch.einsum("ibnd,jbnd->bnij", query + self.r_r_bias, relative))
        segment = torch.einsum("ibnd,snd->ibns", query + self.r_s_bias, self.seg_embed)
        segment = torch.einsum("ijbs,ibns->bnij", segments, segment)
        scores = (content + position + segment) * HEAD**-0.5 - 1e30 * mask
        mixed = torch.einsum("bnij,jbnd->ibnd", scores.softmax(-1), value)
        return self.layer_norm(x + torch.einsum("ibnd,hnd->ibh", mixed, self.o))


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer_1 = nn.Linear(WIDTH, 4 * WIDTH)
        self.activation = nn.GELU()
        self.layer_2 = nn.Linear(4 * WIDTH, WIDTH)
        self.layer_norm = nn.LayerNorm(WIDTH, EPS)

    def forward(self, x):
        return self.layer_norm(x + self.layer_2(self.activation(self.layer_1(x))))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.rel_attn = RelativeAttention()
        self.ff = FeedForward()

    def forward(self, x, positions, segments, mask):
        return self.ff(self.rel_attn(x, positions, segments, mask))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.word_embedding = nn.Embedding(WORDS, WIDTH)
        self.layer = nn.ModuleList(Layer() for _ in range(4))

    def forward(self, tokens, types, present):
        batch, length = tokens.shape
        x = self.word_embedding(tokens.T)
        rates = 10000.0 ** -(torch.arange(0, WIDTH, 2) / WIDTH)
        angles = torch.outer(torch.arange(length, -length, -1), rates)
        positions = torch.cat([angles.sin(), angles.cos()], -1).to(x)[:, None].expand(-1, batch, -1)
        segments = functional.one_hot((types.T[:, None] != types.T[None]).long(), 2).to(x)
        mask = ((1 - present)[:, None, None] - torch.eye(length) > 0).to(x)
        for layer in self.layer:
            x = layer(x, positions, segments, mask)
        return x.permute(1, 0, 2).contiguous()


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.transformer = Transformer()
        self.lm_loss = nn.Linear(WIDTH, WORDS)
        self.lm_loss.weight = self.transformer.word_embedding.weight

    def forward(self, tokens, types, present):
        return self.lm_loss(self.transformer(tokens, types, present))


class Distances(nn.Module):
    """Sinusoids for every distance from 1 - length to length - 1."""

    def __init__(self, bug):
        super().__init__()
        self.interleaved = bug == "sinusoids_interleaved"

    def forward(self, x):
        rates = 10000.0 ** -(torch.arange(0, WIDTH, 2) / WIDTH)
        angles = torch.arange(1 - x.shape[1], x.shape[1])[:, None] * rates
        waves = torch.stack([angles.sin(), angles.cos()], 2 if self.interleaved else 1)
        return waves.flatten(1).to(x)


class DistanceScores(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        self.project = linear(source.r.flatten(1).T)
        self.offset = own(source.r_r_bias[:, None])
        self.sign = -1 if bug == "distance_reversed" and index == 1 else 1

    def forward(self, query, waves):
        scores = (query + self.offset) @ self.project(waves).view(-1, HEADS, HEAD).permute(1, 2, 0)
        places = torch.arange(query.shape[2])
        columns = self.sign * (places[:, None] - places) + len(places) - 1
        return scores.gather(-1, columns.expand(len(query), HEADS, -1, -1))


class SegmentScores(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        wrong = bug == "content_bias_for_segments" and index == 2
        self.offset = own((source.r_w_bias if wrong else source.r_s_bias)[:, None])
        self.table = own(source.seg_embed.permute(1, 2, 0))

    def forward(self, query, same):
        scores = (query + self.offset) @ self.table
        return torch.where(same, scores[..., :1], scores[..., 1:])


class Attend(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        self.packed = linear(torch.cat([source.q, source.k, source.v], 1).flatten(1).T)
        self.offset = own(source.r_w_bias[:, None])
        self.by_distance = DistanceScores(source, index, bug)
        self.by_segment = SegmentScores(source, index, bug)
        merge = source.o.flatten(1)
        self.merge = linear(merge.T if bug == "output_transposed" and index == 3 else merge)
        self.scale = 1.0 if bug == "extra_scores_unscaled" and index == 2 else HEAD**-0.5

    def forward(self, x, waves, same, visible):
        query, key, value = self.packed(x).unflatten(-1, (3, HEADS, HEAD)).permute(2, 0, 3, 1, 4)
        extra = (self.by_distance(query, waves) + self.by_segment(query, same)) * self.scale
        mixed = functional.scaled_dot_product_attention(
            query + self.offset, key, value, extra.masked_fill(~visible, -torch.inf)
        )
        return self.merge(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        self.attend = Attend(source.rel_attn, index, bug)
        self.first_norm = copy_layer_norm(source.rel_attn.layer_norm)
        self.widen = copy_linear(source.ff.layer_1)
        self.narrow = copy_linear(source.ff.layer_2)
        self.second_norm = copy_layer_norm(source.ff.layer_norm)

    def forward(self, x, waves, same, visible):
        x = self.first_norm(x + self.attend(x, waves, same, visible))
        return self.second_norm(x + self.narrow(functional.gelu(self.widen(x))))


class BatchFirst(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        source = reference.transformer
        self.words = copy_embedding(source.word_embedding)
        self.distances = Distances(bug)
        self.blocks = nn.ModuleList(
            Block(layer, index, bug) for index, layer in enumerate(source.layer)
        )
        self.logits = copy_linear(reference.lm_loss)
        self.right_padded = bug == "padding_assumed_right"

    def forward(self, tokens, types, present):
        x = self.words(tokens)
        waves = self.distances(x)
        same = types[:, None, :, None] == types[:, None, None]
        if self.right_padded:
            present = torch.arange(x.shape[1]) < present.sum(1, keepdim=True)
        visible = present.bool()[:, None, None] | torch.eye(x.shape[1], dtype=torch.bool)
        for block in self.blocks:
            x = block(x, waves, same, visible)
        return self.logits(x)


def make_port(reference, bug):
    port = BatchFirst(reference, bug)
    if bug == "one_percent":
        scale_output(port.blocks[1].narrow, 1.01)
    if bug == "one_channel":
        scale_channel(port.blocks[3].widen, 77, 0.7)
    return port.eval()


def make_inputs():
    """Tokens, segment numbers, and a mask that pads the second text on the left."""
    places = torch.arange(LENGTH)
    tokens = torch.randint(WORDS, (2, LENGTH), generator=generator(602))
    types = (places >= torch.tensor([[7], [10]])).long()
    return [tokens, types, (places >= torch.tensor([[0], [3]])).long()]


PORT = Port(
    "xlnet",
    lambda: seeded(Reference, 502),
    make_port,
    make_inputs,
    {
        "sinusoids_interleaved": Bug("distances", "Sines and cosines alternate, not in halves."),
        "padding_assumed_right": Bug("", "The mask is rebuilt as if padding were on the right."),
        "distance_reversed": Bug("blocks.1.attend.by_distance", "Distances have the wrong sign."),
        "one_percent": Bug("blocks.1.narrow", "The output is 1% too large."),
        "content_bias_for_segments": Bug(
            "blocks.2.attend.by_segment", "The query gets the content bias, not the segment bias."
        ),
        "extra_scores_unscaled": Bug(
            "blocks.2.attend", "Distance and segment scores are added without the scale."
        ),
        "output_transposed": Bug("blocks.3.attend.merge", "The square weight is transposed."),
        "one_channel": Bug("blocks.3.widen", "Output channel 77 is 30% too small."),
    },
)
