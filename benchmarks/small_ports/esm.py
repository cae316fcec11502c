"""An ESM-2 protein model whose port is batch-first and packs its projections head by head."""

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

VOCABULARY, WIDTH, HEADS, HEAD = 33, 80, 5, 16
START, PAD, END, MASK, KEPT_IN_TRAINING = 0, 1, 2, 32, 1 - 0.15 * 0.8


class RotaryEmbedding(nn.Module):
    def forward(self, query, key):
        rates = 10000.0 ** -(torch.arange(0, HEAD, 2) / HEAD)
        angles = torch.outer(torch.arange(query.shape[1]), rates).repeat(1, 2)
        cos, sin = angles.cos().to(query.dtype), angles.sin().to(query.dtype)
        return tuple(
            x * cos + torch.cat([-x[..., HEAD // 2 :], x[..., : HEAD // 2]], -1) * sin
            for x in (query, key)
        )


class MultiheadAttention(nn.Module):
    """Attention over inputs whose first axis is time."""

    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.v_proj, self.out_proj = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.rot_emb = RotaryEmbedding()

    def forward(self, x, padding):
        parts = self.q_proj(x) * HEAD**-0.5, self.k_proj(x), self.v_proj(x)
        query, key, value = (part.reshape(len(x), -1, HEAD).transpose(0, 1) for part in parts)
        query, key = self.rot_emb(query, key)
        hidden = padding.repeat_interleave(HEADS, 0)[:, None]
        mixed = (query @ key.mT).masked_fill(hidden, -torch.inf).softmax(-1) @ value
        return self.out_proj(mixed.transpose(0, 1).reshape(x.shape))


class TransformerLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.self_attn_layer_norm = nn.LayerNorm(WIDTH)
        self.self_attn = MultiheadAttention()
        self.final_layer_norm = nn.LayerNorm(WIDTH)
        self.fc1 = nn.Linear(WIDTH, 4 * WIDTH)
        self.fc2 = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x, padding):
        x = x + self.self_attn(self.self_attn_layer_norm(x), padding)
        return x + self.fc2(functional.gelu(self.fc1(self.final_layer_norm(x))))


class LanguageHead(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.dense = nn.Linear(WIDTH, WIDTH)
        self.layer_norm = nn.LayerNorm(WIDTH)
        self.weight, self.bias = weight, nn.Parameter(torch.zeros(VOCABULARY))

    def forward(self, x):
        x = self.layer_norm(functional.gelu(self.dense(x)))
        return functional.linear(x, self.weight) + self.bias


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed_tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(TransformerLayer() for _ in range(4))
        self.emb_layer_norm_after = nn.LayerNorm(WIDTH)
        self.lm_head = LanguageHead(self.embed_tokens.weight)

    def forward(self, tokens):
        padding, masked = tokens == PAD, tokens == MASK
        x = self.embed_tokens(tokens).masked_fill(masked[..., None], 0)
        observed = (masked.sum(-1) / (~padding).sum(-1)).to(x.dtype)
        x = x * KEPT_IN_TRAINING / (1 - observed)[:, None, None]
        x = x.masked_fill(padding[..., None], 0).transpose(0, 1)
        for layer in self.layers:
            x = layer(x, padding)
        return self.lm_head(self.emb_layer_norm_after(x).transpose(0, 1))


class Residues(nn.Module):
    """Embeds tokens, blanks masks and padding, and makes up for the share that is masked."""

    def __init__(self, source, bug):
        super().__init__()
        self.table = copy_embedding(source)
        self.count_padding = bug == "length_counts_padding"

    def forward(self, tokens):
        real, masked = tokens != PAD, tokens == MASK
        length = tokens.shape[1] if self.count_padding else real.sum(1, keepdim=True)
        gain = (real & ~masked) * KEPT_IN_TRAINING * length / (length - masked.sum(1, keepdim=True))
        x = self.table(tokens)
        return x * gain[..., None].to(x.dtype)


class Spin(nn.Module):
    """Rotary positions as a complex product."""

    def __init__(self, neighbours):
        super().__init__()
        self.neighbours = neighbours

    def forward(self, x):
        angles = torch.arange(x.shape[-2])[:, None] / 1e4 ** (torch.arange(0, HEAD, 2) / HEAD)
        shape, axis = ((-1, 2), -1) if self.neighbours else ((2, -1), -2)
        pairs = torch.complex(*x.float().unflatten(-1, shape).unbind(axis))
        pairs = pairs * torch.polar(torch.ones_like(angles), angles)
        return torch.stack([pairs.real, pairs.imag], axis).flatten(-2).to(x.dtype)


class Contact(nn.Module):
    def __init__(self, layer, index, bug):
        super().__init__()
        source = layer.self_attn
        self.norm = copy_layer_norm(layer.self_attn_layer_norm)
        parts = source.q_proj, source.k_proj, source.v_proj
        weight = torch.stack([part.weight.view(HEADS, HEAD, WIDTH) for part in parts], 1)
        axis = 0 if bug == "bias_packed_by_part" and index == 2 else 1
        bias = torch.stack([part.bias.view(HEADS, HEAD) for part in parts], axis)
        self.packed = linear(weight.flatten(0, 2), bias.flatten())
        self.spin = Spin(bug == "rotary_neighbours" and index == 0)
        self.out = copy_linear(source.out_proj)
        self.unmasked = bug == "padding_visible" and index == 1

    def forward(self, x, visible):
        parts = self.packed(self.norm(x)).unflatten(-1, (HEADS, 3, HEAD)).permute(3, 0, 2, 1, 4)
        query, key = self.spin(parts[:2])
        mask = None if self.unmasked else visible[:, None, None]
        mixed = functional.scaled_dot_product_attention(query, key, parts[2], mask)
        return x + self.out(mixed.transpose(1, 2).flatten(2))


class Transition(nn.Module):
    def __init__(self, layer, bug):
        super().__init__()
        norm, first = layer.final_layer_norm, layer.fc1
        self.up = linear(first.weight * norm.weight, first.bias + first.weight @ norm.bias)
        self.bend = nn.GELU("tanh" if bug == "tanh_gelu" else "none")
        self.down = copy_linear(layer.fc2)

    def forward(self, x):
        return x + self.down(self.bend(self.up(functional.layer_norm(x, (WIDTH,)))))


class Predict(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        head = reference.lm_head
        self.trunk_norm = copy_layer_norm(reference.emb_layer_norm_after)
        self.mix = copy_linear(head.dense)
        self.norm = copy_layer_norm(head.layer_norm)
        self.letters = linear(head.weight, None if bug == "output_bias_dropped" else head.bias)

    def forward(self, x):
        return self.letters(self.norm(functional.gelu(self.mix(self.trunk_norm(x)))))


class Protein(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        layers = list(enumerate(reference.layers))
        self.residues = Residues(reference.embed_tokens, bug)
        self.contacts = nn.ModuleList(Contact(layer, index, bug) for index, layer in layers)
        self.transitions = nn.ModuleList(Transition(layer, bug) for layer in reference.layers)
        self.predict = Predict(reference, bug)

    def forward(self, tokens):
        x, visible = self.residues(tokens), tokens != PAD
        for contact, transition in zip(self.contacts, self.transitions, strict=True):
            x = transition(contact(x, visible))
        return self.predict(x)


def make_port(reference, bug):
    port = Protein(reference, bug)
    if bug == "one_percent":
        scale_output(port.contacts[3].out, 1.01)
    if bug == "one_channel":
        scale_channel(port.transitions[2].up, 203, 1.3)
    return port.eval()


def make_inputs():
    tokens = torch.randint(4, 24, (2, 22), generator=generator(905))
    tokens[:, 0], tokens[0, -1], tokens[1, 15], tokens[1, 16:] = START, END, END, PAD
    tokens[0, [4, 13]], tokens[1, [2, 7, 11]] = MASK, MASK
    return [tokens]


PORT = Port(
    "esm",
    lambda: seeded(Reference, 805),
    make_port,
    make_inputs,
    {
        "length_counts_padding": Bug("residues", "The masked share is of the padded length."),
        "rotary_neighbours": Bug("contacts.0.spin", "Neighbours are paired, not halves."),
        "tanh_gelu": Bug("transitions.0.bend", "Every block uses the tanh form of GELU."),
        "padding_visible": Bug("contacts.1", "Padding is not hidden from attention."),
        "bias_packed_by_part": Bug("contacts.2.packed", "The bias is not packed head by head."),
        "one_channel": Bug("transitions.2.up", "Output channel 203 is 30% too large."),
        "one_percent": Bug("contacts.3.out", "The output is 1% too large."),
        "output_bias_dropped": Bug("predict.letters", "The tied output layer lacks its bias."),
    },
)
