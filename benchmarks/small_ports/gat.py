"""A dense graph attention network whose port fuses the heads and works on a list of edges."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_linear,
    generator,
    linear,
    own,
    scale_channel,
    scale_output,
    seeded,
)

NODES, FEATURES, HEADS, HEAD, WIDTH, CLASSES, SLOPE = 18, 24, 4, 12, 48, 10, 0.2


class AttentionHead(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.transform = nn.Linear(inputs, outputs, bias=False)
        self.attend_self = nn.Linear(outputs, 1, bias=False)
        self.attend_neighbour = nn.Linear(outputs, 1, bias=False)
        self.leaky_relu = nn.LeakyReLU(SLOPE)
        self.bias = nn.Parameter(torch.empty(outputs))

    def forward(self, x, adjacency):
        x = self.transform(x)
        scores = self.leaky_relu(self.attend_self(x) + self.attend_neighbour(x).mT)
        return scores.masked_fill(~adjacency, -torch.inf).softmax(-1) @ x + self.bias


class GraphAttention(nn.Module):
    def __init__(self, inputs, outputs, last=False):
        super().__init__()
        self.heads = nn.ModuleList(AttentionHead(inputs, outputs) for _ in range(HEADS))
        self.skip = None if last else nn.Linear(inputs, HEADS * outputs, bias=False)
        self.activation = nn.Identity() if last else nn.ELU()

    def forward(self, x, adjacency):
        heads = [head(x, adjacency) for head in self.heads]
        if self.skip is None:
            return self.activation(torch.stack(heads).mean(0))
        return self.activation(torch.cat(heads, -1) + self.skip(x))


class Reference(nn.Module):
    """Node i receives from node j where `adjacency[:, i, j]` is set, and from itself."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(GraphAttention(size, HEAD) for size in (FEATURES, WIDTH, WIDTH))
        self.layers.append(GraphAttention(WIDTH, CLASSES, last=True))

    def forward(self, x, adjacency):
        adjacency = adjacency | torch.eye(x.shape[1], dtype=torch.bool)
        for layer in self.layers:
            x = layer(x, adjacency)
        return x


class Edges(nn.Module):
    """Lists senders and receivers in the union of the graphs, with the loops last."""

    def __init__(self, bug):
        super().__init__()
        self.reversed = bug == "edges_reversed"

    def forward(self, adjacency):
        graphs, nodes, _ = adjacency.shape
        graph, receiver, sender = adjacency.nonzero().T
        pairs = torch.stack([receiver, sender] if self.reversed else [sender, receiver])
        return torch.cat([pairs + graph * nodes, torch.arange(graphs * nodes).expand(2, -1)], 1)


class EdgeScores(nn.Module):
    def __init__(self, heads, index, bug):
        super().__init__()
        sending = torch.cat([head.attend_neighbour.weight for head in heads])
        receiving = torch.cat([head.attend_self.weight for head in heads])
        if bug == "attention_vectors_swapped" and index == 2:
            sending, receiving = receiving, sending
        self.sending, self.receiving = own(sending), own(receiving)
        self.slope = 0.01 if bug == "default_slope" and index == 1 else SLOPE

    def forward(self, x, edges):
        scores = (x * self.sending).sum(-1)[edges[0]] + (x * self.receiving).sum(-1)[edges[1]]
        return functional.leaky_relu(scores, self.slope)


class GroupSoftmax(nn.Module):
    def forward(self, scores, groups):
        zeros = scores.new_zeros(int(groups.max()) + 1, HEADS)
        spread = groups[:, None].expand_as(scores)
        peaks = zeros.scatter_reduce(0, spread, scores, "amax", include_self=False)
        weights = (scores - peaks[groups]).exp()
        return weights / zeros.index_add(0, groups, weights)[groups]


class Messages(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        self.project = linear(torch.cat([head.transform.weight for head in source.heads]))
        self.score = EdgeScores(source.heads, index, bug)
        self.normalise = GroupSoftmax()
        self.bias = own(torch.stack([head.bias for head in source.heads]))
        self.group_row = 0 if bug == "softmax_over_senders" and index == 1 else 1

    def forward(self, x, edges):
        x = self.project(x).unflatten(1, (HEADS, -1))
        weights = self.normalise(self.score(x, edges), edges[self.group_row])
        return self.bias.expand_as(x).index_add(0, edges[1], weights[..., None] * x[edges[0]])


class Hidden(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        self.messages = Messages(source, index, bug)
        self.bypass = copy_linear(source.skip)
        self.heads_last = bug == "heads_interleaved" and index == 2

    def forward(self, x, edges):
        heads = self.messages(x, edges)
        return functional.elu((heads.mT if self.heads_last else heads).flatten(1) + self.bypass(x))


class Sparse(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        *hidden, last = reference.layers
        self.edges = Edges(bug)
        self.hidden = nn.ModuleList(Hidden(layer, index, bug) for index, layer in enumerate(hidden))
        self.votes = Messages(last, len(hidden), bug)
        self.combine = torch.sum if bug == "heads_summed" else torch.mean

    def forward(self, features, adjacency):
        x, edges = features.flatten(0, 1), self.edges(adjacency)
        for layer in self.hidden:
            x = layer(x, edges)
        return self.combine(self.votes(x, edges), 1).unflatten(0, features.shape[:2])


def make_port(reference, bug):
    port = Sparse(reference, bug)
    if bug == "one_percent":
        scale_output(port.hidden[2].bypass, 1.01)
    if bug == "one_channel":
        scale_channel(port.hidden[0].messages.project, 30, 1.3)
    return port.eval()


def make_inputs():
    random = generator(1707)
    adjacency = torch.rand(2, NODES, NODES, generator=random) < 0.2
    features = torch.randn(2, NODES, FEATURES, generator=random)
    return [features, adjacency & ~torch.eye(NODES, dtype=torch.bool)]


PORT = Port(
    "gat",
    lambda: seeded(Reference, 707),
    make_port,
    make_inputs,
    {
        "edges_reversed": Bug("edges", "Senders and receivers are swapped."),
        "one_channel": Bug("hidden.0.messages.project", "Output channel 30 is 30% too large."),
        "default_slope": Bug("hidden.1.messages.score", "The negative slope is 0.01, not 0.2."),
        "softmax_over_senders": Bug("hidden.1.messages", "Edges are normalised by their sender."),
        "attention_vectors_swapped": Bug(
            "hidden.2.messages.score", "The sender's and receiver's vectors are swapped."
        ),
        "heads_interleaved": Bug("hidden.2", "Heads are interleaved, not concatenated."),
        "one_percent": Bug("hidden.2.bypass", "The output is 1% too large."),
        "heads_summed": Bug("", "The last layer's heads are summed, not averaged."),
    },
)
