"""A graph isomorphism network whose port uses an adjacency matrix and folds its batch norms."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    gain_and_shift,
    generator,
    linear,
    own,
    seeded,
)

FEATURES, WIDTH, LAYERS, CLASSES = 10, 32, 3, 8
SIZES = (9, 14, 6, 12)  # The number of nodes in each graph of the batch.


class MLP(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.linears = nn.ModuleList([nn.Linear(inputs, WIDTH), nn.Linear(WIDTH, WIDTH)])
        self.batch_norm = nn.BatchNorm1d(WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return self.linears[1](self.batch_norm(self.linears[0](x)).relu())


class GINConv(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.eps, self.nn = nn.Parameter(torch.zeros(1)), MLP(inputs)

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        summed = torch.zeros_like(x).index_add(0, edges[1], x[edges[0]])
        return self.nn((1 + self.eps) * x + summed)


class Reference(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        widths = [FEATURES] + [WIDTH] * LAYERS
        self.convs = nn.ModuleList(GINConv(width) for width in widths[:-1])
        self.batch_norms = nn.ModuleList(nn.BatchNorm1d(WIDTH) for _ in range(LAYERS))
        self.linears_prediction = nn.ModuleList(nn.Linear(width, CLASSES) for width in widths)

    def forward(self, x: Tensor, edges: Tensor, graphs: Tensor) -> Tensor:
        hidden = [x]
        for layer, norm in zip(self.convs, self.batch_norms, strict=True):
            hidden.append(norm(layer(hidden[-1], edges)).relu())
        score = 0
        for state, layer in zip(hidden, self.linears_prediction, strict=True):
            pooled = state.new_zeros(len(SIZES), state.shape[1]).index_add(0, graphs, state)
            score = score + layer(pooled)
        return score


@torch.no_grad()
def make_reference() -> Reference:
    model, random = seeded(Reference, 13071), generator(13072)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d):
            module.weight.uniform_(0.6, 1.4, generator=random)
            module.running_mean.normal_(0, 0.3, generator=random)
            module.running_var.uniform_(0.4, 1.2, generator=random)
    for layer, eps in zip(model.convs, (0.25, -0.15, 0.1), strict=True):
        layer.eps.fill_(eps)
        layer.nn.batch_norm.running_var *= 6  # Sums over neighbours vary more than their terms.
    return model


def folded(layer: nn.Linear, norm: nn.BatchNorm1d, bug: str | None = None) -> nn.Linear:
    gain, shift = gain_and_shift(norm)
    if bug == "variance_without_root":
        gain = norm.weight / (norm.running_var + norm.eps)
        shift = norm.bias - gain * norm.running_mean
    bias = layer.bias if bug == "bias_not_scaled" else layer.bias * gain
    return linear(layer.weight * gain[:, None], bias + shift)


class Adjacency(nn.Module):
    """Counts the edges into each row's node from each column's node."""

    def __init__(self, bug: str | None) -> None:
        super().__init__()
        self.reverse, self.count = bug == "edges_reversed", bug != "repeated_edges_lost"

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        sources, targets = edges.flip(0) if self.reverse else edges
        matrix = x.new_zeros(len(x), len(x))
        return matrix.index_put((targets, sources), x.new_ones(()), accumulate=self.count)


class Gather(nn.Module):
    def __init__(self, eps: Tensor) -> None:
        super().__init__()
        self.own_weight, self.average = own(1 + eps), False

    def forward(self, x: Tensor, adjacency: Tensor) -> Tensor:
        if self.average:
            adjacency = adjacency / adjacency.sum(1, keepdim=True).clamp(min=1)
        return torch.addmm(self.own_weight * x, adjacency, x)


class Round(nn.Module):
    def __init__(self, source: GINConv, norm: nn.BatchNorm1d, index: int, bug: str | None) -> None:
        super().__init__()
        first, second = source.nn.linears
        self.gather = Gather(source.eps)
        self.inner = folded(
            first, source.nn.batch_norm, bug if index == 2 and bug == "bias_not_scaled" else None
        )
        self.outer = folded(second, norm, bug if bug == "variance_without_root" else None)
        self.activated = not (bug == "last_relu_missing" and index == LAYERS - 1)

    def forward(self, x: Tensor, adjacency: Tensor) -> Tensor:
        x = self.outer(self.inner(self.gather(x, adjacency)).relu())
        return x.relu() if self.activated else x


class Readout(nn.Module):
    """Scores every depth's pooled nodes with a single layer."""

    def __init__(self, heads: nn.ModuleList, bug: str | None) -> None:
        super().__init__()
        biases = torch.stack([head.bias for head in heads])
        self.score = linear(
            torch.cat([head.weight for head in heads], 1),
            biases[-1] if bug == "only_last_bias" else biases.sum(0),
        )

    def forward(self, states: Tensor, graphs: Tensor) -> Tensor:
        members = functional.one_hot(graphs, len(SIZES)).T.to(states.dtype)
        return self.score(members @ states)


class DenseNetwork(nn.Module):
    def __init__(self, reference: Reference, bug: str | None) -> None:
        super().__init__()
        self.connect = Adjacency(bug)
        self.rounds = nn.ModuleList(
            Round(layer, reference.batch_norms[i], i, bug)
            for i, layer in enumerate(reference.convs)
        )
        self.readout = Readout(reference.linears_prediction, bug)

    def forward(self, x: Tensor, edges: Tensor, graphs: Tensor) -> Tensor:
        adjacency, states = self.connect(x, edges), [x]
        for step in self.rounds:
            states.append(step(states[-1], adjacency))
        return self.readout(torch.cat(states, 1), graphs)


def make_port(reference: Reference, bug: str | None) -> DenseNetwork:
    port = DenseNetwork(reference, bug)
    if bug == "epsilon_not_loaded":
        port.rounds[1].gather.own_weight = own(torch.ones(1))
    if bug == "mean_of_neighbours":
        for step in port.rounds:
            step.gather.average = True
    return port.eval()


def make_inputs() -> list[Tensor]:
    """Directed graphs, in which some edges are repeated."""
    random, edges, start = generator(13073), [], 0
    for size in SIZES:
        sources = torch.randint(size, (2 * size,), generator=random)
        targets = (sources + torch.randint(1, size, (2 * size,), generator=random)) % size
        edges.append(torch.stack([sources, targets]) + start)
        start += size
    features = torch.randn(start, FEATURES, generator=random)
    return [features, torch.cat(edges, 1), torch.repeat_interleave(torch.tensor(SIZES))]


PORT = Port(
    "gin",
    make_reference,
    make_port,
    make_inputs,
    {
        "edges_reversed": Bug("connect", "Messages run from target to source."),
        "repeated_edges_lost": Bug("connect", "A repeated edge counts only once."),
        "mean_of_neighbours": Bug("rounds.0.gather", "Neighbours are averaged, not summed."),
        "variance_without_root": Bug(
            "rounds.0.outer", "The outer norms are folded with the variance, not its root."
        ),
        "epsilon_not_loaded": Bug("rounds.1.gather", "The learned epsilon is left at zero."),
        "bias_not_scaled": Bug(
            "rounds.2.inner", "The layer's bias is not scaled by the norm's gain."
        ),
        "last_relu_missing": Bug("rounds.2", "The last round has no ReLU at its end."),
        "only_last_bias": Bug("readout.score", "It has the last head's bias, not the sum of all."),
    },
)
