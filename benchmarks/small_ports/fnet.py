"""An FNet whose port keeps channels first and replaces the FFT with products of real matrices."""

import math

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_layer_norm,
    copy_linear,
    filled,
    generator,
    own,
    seeded,
)

VOCABULARY, PLACES, KINDS, WIDTH, HIDDEN, DEPTH, EPS = 150, 48, 4, 64, 192, 4, 1e-12


class Embeddings(nn.Module):
    def __init__(self):
        super().__init__()
        self.word_embeddings = nn.Embedding(VOCABULARY, WIDTH)
        self.position_embeddings = nn.Embedding(PLACES, WIDTH)
        self.token_type_embeddings = nn.Embedding(KINDS, WIDTH)
        self.LayerNorm, self.projection = nn.LayerNorm(WIDTH, EPS), nn.Linear(WIDTH, WIDTH)

    def forward(self, tokens, kinds):
        x = self.word_embeddings(tokens) + self.token_type_embeddings(kinds)
        x = x + self.position_embeddings(torch.arange(tokens.shape[1], device=tokens.device))
        return self.projection(self.LayerNorm(x))


class FourierTransform(nn.Module):
    def forward(self, x):
        return torch.fft.fftn(x.float(), dim=(1, 2)).real.to(x.dtype)


class Fourier(nn.Module):
    def __init__(self):
        super().__init__()
        self.self, self.LayerNorm = FourierTransform(), nn.LayerNorm(WIDTH, EPS)

    def forward(self, x):
        return self.LayerNorm(x + self.self(x))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.fourier = Fourier()
        self.intermediate, self.act_fn = nn.Linear(WIDTH, HIDDEN), nn.GELU("tanh")
        self.output, self.LayerNorm = nn.Linear(HIDDEN, WIDTH), nn.LayerNorm(WIDTH, EPS)

    def forward(self, x):
        x = self.fourier(x)
        return self.LayerNorm(x + self.output(self.act_fn(self.intermediate(x))))


class Predictions(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.transform_act_fn = nn.Linear(WIDTH, WIDTH), nn.GELU("tanh")
        self.LayerNorm, self.decoder = nn.LayerNorm(WIDTH, EPS), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, x):
        return self.decoder(self.LayerNorm(self.transform_act_fn(self.dense(x))))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.embeddings = Embeddings()
        self.encoder = nn.Sequential(*(Layer() for _ in range(DEPTH)))
        self.predictions = Predictions()

    def forward(self, tokens, kinds):
        return self.predictions(self.encoder(self.embeddings(tokens, kinds)))


def pointwise(weight, bias):
    layer = nn.Conv1d(weight.shape[1], weight.shape[0], 1, device="meta")
    return filled(layer, weight[..., None], bias)


class Lookup(nn.Module):
    """Words, kinds and places share one table."""

    def __init__(self, source):
        super().__init__()
        tables = (source.word_embeddings, source.token_type_embeddings, source.position_embeddings)
        self.table = own(torch.cat([table.weight for table in tables]))

    def forward(self, tokens, kinds):
        places = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
        rows = torch.stack([tokens, VOCABULARY + kinds, VOCABULARY + KINDS + places])
        return self.table[rows].sum(0).mT


class ColumnNorm(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.scale, self.offset = own(source.weight[:, None]), own(source.bias[:, None])
        self.eps, self.centered = source.eps, True

    def forward(self, x):
        wide = x.float()
        if self.centered:
            wide = wide - wide.mean(1, keepdim=True)
        wide = wide / (wide.square().mean(1, keepdim=True) + self.eps).sqrt()
        return torch.addcmul(self.offset, wide.type_as(x), self.scale)


def waves(count, period, like):
    steps = torch.arange(count, device=like.device)
    angles = (torch.outer(steps, steps) % period) * (math.tau / period)
    return angles.cos().type_as(like), angles.sin().type_as(like)


class Spectrum(nn.Module):
    """The real part of the Fourier transform over channels and tokens."""

    def __init__(self, index, bug):
        super().__init__()
        self.period = PLACES if bug == "matrix_cut_from_longest" else None
        self.sign = 1 if (bug, index) == ("sine_term_added", 2) else -1

    def forward(self, x):
        left_cos, left_sin = waves(WIDTH, WIDTH, x)
        right_cos, right_sin = waves(x.shape[2], self.period or x.shape[2], x)
        return left_cos @ x @ right_cos + self.sign * (left_sin @ x @ right_sin)


class AddAndNorm(nn.Module):
    def __init__(self, branch, norm):
        super().__init__()
        self.branch, self.norm, self.skip = branch, ColumnNorm(norm), True

    def forward(self, x):
        update = self.branch(x)
        return self.norm(x + update if self.skip else update)


class Feed(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.up = pointwise(layer.intermediate.weight, layer.intermediate.bias)
        self.down = pointwise(layer.output.weight, layer.output.bias)

    def forward(self, x):
        return self.down(functional.gelu(self.up(x), approximate="tanh"))


class Guess(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        self.prepare, self.norm = copy_linear(source.dense), copy_layer_norm(source.LayerNorm)
        self.score = copy_linear(source.decoder)
        self.norm_first = bug == "norm_before_activation"

    def forward(self, x):
        x = self.prepare(x.mT)
        if self.norm_first:
            return self.score(functional.gelu(self.norm(x), approximate="tanh"))
        return self.score(self.norm(functional.gelu(x, approximate="tanh")))


class Spectral(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        source = reference.embeddings
        self.lookup, self.first_norm = Lookup(source), ColumnNorm(source.LayerNorm)
        self.enter = pointwise(source.projection.weight, source.projection.bias)
        self.steps = nn.Sequential()
        for index, layer in enumerate(reference.encoder):
            self.steps.append(AddAndNorm(Spectrum(index, bug), layer.fourier.LayerNorm))
            self.steps.append(AddAndNorm(Feed(layer), layer.LayerNorm))
        self.guess = Guess(reference.predictions, bug)

    def forward(self, tokens, kinds):
        x = self.enter(self.first_norm(self.lookup(tokens, kinds)))
        return self.guess(self.steps(x))


def make_port(reference, bug):
    port = Spectral(reference, bug)
    if bug == "large_epsilon":
        port.first_norm.eps = 1e-4
    if bug == "fourier_residual_dropped":
        port.steps[2].skip = False
    if bug == "weight_reshaped":
        source = reference.encoder[1].output
        port.steps[3].branch.down = pointwise(source.weight.T.reshape(WIDTH, HIDDEN), source.bias)
    if bug == "mean_not_removed":
        port.steps[5].norm.centered = False
    if bug == "bias_of_previous_layer":
        port.steps[7].branch.up.bias = own(reference.encoder[2].intermediate.bias)
    return port.eval()


def make_inputs():
    kinds = (torch.arange(30) >= torch.tensor([[12], [17]])).long()
    return [torch.randint(VOCABULARY, (2, 30), generator=generator(5104)), kinds]


PORT = Port(
    "fnet",
    lambda: seeded(Reference, 4104),
    make_port,
    make_inputs,
    {
        "large_epsilon": Bug("first_norm", "The epsilon is 1e-4, not 1e-12."),
        "matrix_cut_from_longest": Bug(
            "steps.0.branch", "The token matrix is a corner of the one for the longest input."
        ),
        "fourier_residual_dropped": Bug("steps.2", "The input is not added to its transform."),
        "weight_reshaped": Bug(
            "steps.3.branch.down", "A weight stored inputs first is reshaped, not transposed."
        ),
        "sine_term_added": Bug("steps.4.branch", "The product of sines is added, not subtracted."),
        "mean_not_removed": Bug("steps.5.norm", "The norm does not subtract the mean."),
        "bias_of_previous_layer": Bug("steps.7.branch.up", "The bias is that of layer 2."),
        "norm_before_activation": Bug("guess", "The norm comes before the GELU."),
    },
)
