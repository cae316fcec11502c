"""SigLIP, ported with per-head fused kernels, linear patches and a precomputed pooling query."""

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
    own,
    scale_channel,
    scale_output,
    seeded,
)

VOCABULARY, LENGTH, PATCH, GRID, WIDTH, HEADS, HEAD, EPS = 100, 12, 6, 4, 48, 3, 16, 1e-6


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.k_proj = nn.Linear(WIDTH, WIDTH)
        self.v_proj = nn.Linear(WIDTH, WIDTH)
        self.q_proj = nn.Linear(WIDTH, WIDTH)
        self.out_proj = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        query, key, value = (
            layer(x).unflatten(-1, (HEADS, HEAD)).transpose(1, 2)
            for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        weights = (query @ key.mT * HEAD**-0.5).softmax(-1)
        return self.out_proj((weights @ value).transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1 = nn.Linear(WIDTH, 3 * WIDTH)
        self.activation_fn = nn.GELU("tanh")
        self.fc2 = nn.Linear(3 * WIDTH, WIDTH)

    def forward(self, x):
        return self.fc2(self.activation_fn(self.fc1(x)))


class EncoderLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer_norm1 = nn.LayerNorm(WIDTH, EPS)
        self.self_attn = Attention()
        self.layer_norm2 = nn.LayerNorm(WIDTH, EPS)
        self.mlp = FeedForward()

    def forward(self, x):
        x = x + self.self_attn(self.layer_norm1(x))
        return x + self.mlp(self.layer_norm2(x))


class PoolingHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.probe = nn.Parameter(torch.zeros(1, 1, WIDTH))
        self.attention = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)
        self.layernorm = nn.LayerNorm(WIDTH, EPS)
        self.mlp = FeedForward()

    def forward(self, x):
        x = self.attention(self.probe.repeat(len(x), 1, 1), x, x)[0]
        return (x + self.mlp(self.layernorm(x)))[:, 0]


class VisionModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.patch_embedding = nn.Conv2d(3, WIDTH, PATCH, PATCH)
        self.position_embedding = nn.Embedding(GRID * GRID, WIDTH)
        self.encoder = nn.Sequential(*(EncoderLayer() for _ in range(3)))
        self.post_layernorm = nn.LayerNorm(WIDTH, EPS)
        self.head = PoolingHead()

    def forward(self, images):
        x = self.patch_embedding(images).flatten(2).transpose(1, 2)
        x = x + self.position_embedding(torch.arange(GRID * GRID))
        return self.head(self.post_layernorm(self.encoder(x)))


class TextModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.token_embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.position_embedding = nn.Embedding(LENGTH, WIDTH)
        self.encoder = nn.Sequential(*(EncoderLayer() for _ in range(3)))
        self.final_layer_norm = nn.LayerNorm(WIDTH, EPS)
        self.head = nn.Linear(WIDTH, WIDTH)

    def forward(self, tokens):
        x = self.token_embedding(tokens) + self.position_embedding(torch.arange(LENGTH))
        return self.head(self.final_layer_norm(self.encoder(x))[:, -1])


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.vision_model = VisionModel()
        self.text_model = TextModel()
        self.register_buffer("logit_scale", torch.tensor(math.log(20)))
        self.register_buffer("logit_bias", torch.tensor(-2.0))

    def forward(self, images, tokens):
        image, text = self.vision_model(images), self.text_model(tokens)
        image = image / image.norm(dim=-1, keepdim=True)
        text = text / text.norm(dim=-1, keepdim=True)
        return image @ text.T * self.logit_scale.exp() + self.logit_bias


class Expansion(nn.Module):
    """A norm and an MLP, added to the input."""

    def __init__(self, norm, source):
        super().__init__()
        self.norm = copy_layer_norm(norm)
        self.dense_in, self.dense_out = copy_linear(source.fc1), copy_linear(source.fc2)
        self.quick = False

    def forward(self, x):
        hidden = self.dense_in(self.norm(x))
        if self.quick:
            return x + self.dense_out(hidden * torch.sigmoid(1.702 * hidden))
        return x + self.dense_out(functional.gelu(hidden, approximate="tanh"))


class Mixing(nn.Module):
    """A norm and self-attention, added to the input; each head's rows are stored together."""

    def __init__(self, norm, source):
        super().__init__()
        parts = source.q_proj, source.k_proj, source.v_proj
        weight = torch.stack([part.weight.view(HEADS, HEAD, WIDTH) for part in parts], 1)
        bias = torch.stack([part.bias.view(HEADS, HEAD) for part in parts], 1)
        self.norm = copy_layer_norm(norm)
        self.heads = linear(weight.flatten(0, 2), bias.flatten())
        self.join = copy_linear(source.out_proj)
        self.causal = False

    def forward(self, x):
        parts = self.heads(self.norm(x)).unflatten(-1, (HEADS, 3, HEAD)).permute(3, 0, 2, 1, 4)
        mixed = functional.scaled_dot_product_attention(*parts, is_causal=self.causal)
        return x + self.join(mixed.transpose(1, 2).flatten(2))


def flat_steps(encoder):
    steps = nn.Sequential()
    for layer in encoder:
        steps.append(Mixing(layer.layer_norm1, layer.self_attn))
        steps.append(Expansion(layer.layer_norm2, layer.mlp))
    return steps


class ProbePool(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        weight, bias = source.attention.in_proj_weight, source.attention.in_proj_bias
        query = source.probe.flatten()
        if bug != "probe_not_projected":
            query = weight[:WIDTH] @ query + bias[:WIDTH]
        self.query = own(query.view(HEADS, HEAD) * HEAD**-0.5)
        self.keys_values = linear(weight[WIDTH:], bias[WIDTH:])
        self.join = copy_linear(source.attention.out_proj)

    def forward(self, x):
        key, value = self.keys_values(x).unflatten(-1, (2, HEADS, HEAD)).unbind(2)
        weights = torch.einsum("hd,bthd->bht", self.query, key).softmax(-1)
        return self.join(torch.einsum("bht,bthd->bhd", weights, value).flatten(1))


class Tiles(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        stem, places = source.patch_embedding, source.position_embedding.weight
        if bug == "position_grid_transposed":
            places = places.view(GRID, GRID, WIDTH).transpose(0, 1).flatten(0, 1)
        self.project, self.places = linear(stem.weight.flatten(1), stem.bias), own(places)

    def forward(self, images):
        return self.project(functional.unfold(images, PATCH, stride=PATCH).mT) + self.places


class Captions(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.words = copy_embedding(source.token_embedding)
        self.places = own(source.position_embedding.weight)
        self.steps = flat_steps(source.encoder)
        self.norm = copy_layer_norm(source.final_layer_norm)
        self.project = copy_linear(source.head)

    def forward(self, tokens):
        return self.project(self.norm(self.steps(self.words(tokens) + self.places)[:, -1]))


class Similarity(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        scale = source.logit_scale
        self.gain = own(scale if bug == "scale_not_exponentiated" else scale.exp())
        self.shift = own(source.logit_bias)

    def forward(self, image, text):
        return functional.cosine_similarity(image[:, None], text, -1) * self.gain + self.shift


class Matcher(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        vision = reference.vision_model
        self.picture = nn.Sequential()
        self.picture.add_module("tiles", Tiles(vision, bug))
        self.picture.add_module("steps", flat_steps(vision.encoder))
        self.picture.add_module("norm", copy_layer_norm(vision.post_layernorm))
        self.picture.add_module("pool", ProbePool(vision.head, bug))
        self.picture.add_module("refine", Expansion(vision.head.layernorm, vision.head.mlp))
        self.caption = Captions(reference.text_model)
        self.similarity = Similarity(reference, bug)

    def forward(self, images, tokens):
        return self.similarity(self.picture(images), self.caption(tokens))


def make_port(reference, bug):
    port = Matcher(reference, bug)
    if bug == "quick_gelu":
        port.picture.steps[3].quick = True
    if bug == "causal_text":
        for step in port.caption.steps[::2]:
            step.causal = True
    if bug == "bias_not_regrouped":
        source = reference.text_model.encoder[2].self_attn
        biases = source.q_proj.bias, source.k_proj.bias, source.v_proj.bias
        port.caption.steps[4].heads.bias = own(torch.cat(biases))
    if bug == "one_percent":
        scale_output(port.picture.steps[4].join, 1.01)
    if bug == "one_channel":
        scale_channel(port.caption.steps[3].dense_out, 5, 0.7)
    return port.eval()


PORT = Port(
    "siglip",
    lambda: seeded(Reference, 304),
    make_port,
    lambda: [
        torch.randn(2, 3, GRID * PATCH, GRID * PATCH, generator=generator(404)),
        torch.randint(VOCABULARY, (2, LENGTH), generator=generator(504)),
    ],
    {
        "position_grid_transposed": Bug("picture.tiles", "Positions are in column order."),
        "quick_gelu": Bug("picture.steps.3", "The activation is CLIP's quick GELU."),
        "one_percent": Bug("picture.steps.4.join", "The output is 1% too large."),
        "probe_not_projected": Bug("picture.pool", "The probe skips the query projection."),
        "causal_text": Bug("caption.steps.0", "Text attention is causal, as in CLIP."),
        "one_channel": Bug("caption.steps.3.dense_out", "Output channel 5 is 30% too small."),
        "bias_not_regrouped": Bug("caption.steps.4.heads", "The bias is not grouped by head."),
        "scale_not_exponentiated": Bug("similarity", "The log of the scale is used as the scale."),
    },
)
