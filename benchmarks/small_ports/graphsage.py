"""A GraphSAGE whose port uses a dense adjacency matrix, fuses projections and folds norms."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_linear,
    gain_and_shift,
    generator,
    linear,
    own,
    seeded,
)

NODES, EDGES, FEATURES, WIDTH, CLASSES = 80, 400, 24, 48, 10
AGGREGATORS = ("mean", "max", "mean")


class Aggregation(nn.Module):
    """Reduces the messages that reach each node. A node with none gets zeros."""

    def __init__(self, kind):
        super().__init__()
        self.reduce = "amax" if kind == "max" else kind

    def forward(self, x, edge_index):
        sources, targets = edge_index
        index = targets[:, None].expand(-1, x.shape[1])
        return torch.zeros_like(x).scatter_reduce(
            0, index, x[sources], self.reduce, include_self=False
        )


class SAGEConv(nn.Module):
    def __init__(self, inputs, kind):
        super().__init__()
        self.lin = nn.Linear(inputs, inputs) if kind == "max" else None
        self.aggr_module = Aggregation(kind)
        self.lin_l, self.lin_r = nn.Linear(inputs, WIDTH), nn.Linear(inputs, WIDTH, bias=False)

    def forward(self, x, edge_index):
        messages = x if self.lin is None else self.lin(x).relu()
        out = self.lin_l(self.aggr_module(messages, edge_index)) + self.lin_r(x)
        return functional.normalize(out, dim=-1)


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(
            SAGEConv(WIDTH if index else FEATURES, kind) for index, kind in enumerate(AGGREGATORS)
        )
        self.norms = nn.ModuleList(nn.BatchNorm1d(WIDTH) for _ in AGGREGATORS)
        self.act = nn.ReLU()
        self.lin = nn.Linear(len(AGGREGATORS) * WIDTH, WIDTH)
        self.classifier = nn.Linear(WIDTH, CLASSES)

    def forward(self, x, edge_index):
        outputs = []
        for layer, norm in zip(self.convs, self.norms, strict=True):
            x = self.act(norm(layer(x, edge_index)))
            outputs.append(x)
        return self.classifier(self.act(self.lin(torch.cat(outputs, -1)))).log_softmax(-1)


@torch.no_grad()
def make_reference():
    model = seeded(Reference, 4801)
    random = generator(4802)
    # The norms see rows of unit length, so their statistics are small.
    for norm in model.norms:
        norm.weight.uniform_(0.6, 1.4, generator=random)
        norm.running_mean.normal_(0, 0.03, generator=random)
        norm.running_var.uniform_(0.6 / WIDTH, 1.4 / WIDTH, generator=random)
    return model


def make_inputs():
    """A directed graph in which some edges are repeated and the first two nodes receive none."""
    random = generator(5801)
    features = torch.randn(NODES, FEATURES, generator=random)
    sources = torch.randint(NODES, (EDGES,), generator=random)
    targets = torch.randint(2, NODES, (EDGES,), generator=random)
    return [features, torch.stack([sources, targets])]


class Adjacency(nn.Module):
    """Counts the edges into each row's node from each column's node."""

    def __init__(self, bug):
        super().__init__()
        self.accumulate = bug != "repeated_edges_counted_once"

    def forward(self, x, edges):
        links = x.new_zeros(len(x), len(x))
        return links.index_put((edges[1], edges[0]), x.new_ones(edges.shape[1]), self.accumulate)


class Average(nn.Module):
    def __init__(self):
        super().__init__()
        self.axis = 1

    def forward(self, x, links):
        return links @ x / links.sum(self.axis).clamp(min=1)[:, None]


class Strongest(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.message, self.with_self = copy_linear(source), False

    def forward(self, x, links):
        linked = links > 0
        if self.with_self:
            linked = linked | torch.eye(len(x), dtype=torch.bool, device=x.device)
        # Messages are never negative, so zero can stand for a missing edge.
        return (linked[:, :, None] * self.message(x).relu()).amax(1)


class Settle(nn.Module):
    """Unit length, a frozen batch norm and the activation."""

    def __init__(self, norm):
        super().__init__()
        self.gain, self.shift = map(own, gain_and_shift(norm))
        self.axis = 1

    def forward(self, x):
        unit = x * x.square().sum(self.axis, keepdim=True).clamp(min=1e-24).rsqrt()
        return (unit * self.gain + self.shift).relu()


class Hop(nn.Module):
    def __init__(self, source, norm, index, bug):
        super().__init__()
        self.gather = Average() if source.lin is None else Strongest(source.lin)
        weights = [source.lin_r.weight, source.lin_l.weight]
        if (bug, index) == ("halves_swapped", 2):
            weights.reverse()
        self.combine, self.settle = linear(torch.cat(weights, 1), source.lin_l.bias), Settle(norm)
        self.backwards = (bug, index) == ("edges_reversed", 2)

    def forward(self, x, links):
        around = self.gather(x, links.T if self.backwards else links)
        return self.settle(self.combine(torch.cat([x, around], 1)))


class Readout(nn.Module):
    """Projects each hop's output apart, in place of joining them."""

    def __init__(self, reference, bug):
        super().__init__()
        self.parts = nn.ModuleList(linear(part) for part in reference.lin.weight.split(WIDTH, 1))
        self.bias, self.score = own(reference.lin.bias), copy_linear(reference.classifier)
        self.bias_each = bug == "bias_added_for_each_hop"

    def forward(self, states):
        parts = [part(state) for part, state in zip(self.parts, states, strict=True)]
        x = sum(part + self.bias for part in parts) if self.bias_each else sum(parts) + self.bias
        scores = self.score(x.relu())
        return scores - scores.logsumexp(1, keepdim=True)


class Dense(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.adjacency = Adjacency(bug)
        self.hops = nn.ModuleList(
            Hop(source, reference.norms[index], index, bug)
            for index, source in enumerate(reference.convs)
        )
        self.readout = Readout(reference, bug)

    def forward(self, x, edges):
        links, states = self.adjacency(x, edges), []
        for hop in self.hops:
            x = hop(x, links)
            states.append(x)
        return self.readout(states)


def make_port(reference, bug):
    port = Dense(reference, bug)
    if bug == "divided_by_out_degree":
        port.hops[0].gather.axis = port.hops[2].gather.axis = 0
    if bug == "keras_epsilon":
        for hop, norm in zip(port.hops, reference.norms, strict=True):
            gain = norm.weight * (norm.running_var + 1e-3).rsqrt()
            hop.settle.gain, hop.settle.shift = own(gain), own(norm.bias - gain * norm.running_mean)
    if bug == "self_loops_added":
        port.hops[1].gather.with_self = True
    if bug == "unit_length_over_nodes":
        port.hops[1].settle.axis = 0
    return port.eval()


PORT = Port(
    "graphsage",
    make_reference,
    make_port,
    make_inputs,
    {
        "repeated_edges_counted_once": Bug("adjacency", "A repeated edge is counted once."),
        "divided_by_out_degree": Bug(
            "hops.0.gather", "The sum is divided by the edges that leave the node."
        ),
        "keras_epsilon": Bug("hops.0.settle", "Every norm's epsilon is 1e-3, not 1e-5."),
        "self_loops_added": Bug("hops.1.gather", "Each node is among its own neighbours."),
        "unit_length_over_nodes": Bug("hops.1.settle", "Columns, not rows, get unit length."),
        "edges_reversed": Bug("hops.2", "The adjacency matrix is passed on transposed."),
        "halves_swapped": Bug(
            "hops.2.combine", "The node's and the neighbours' weights are swapped."
        ),
        "bias_added_for_each_hop": Bug("readout", "The bias is added three times."),
    },
)
