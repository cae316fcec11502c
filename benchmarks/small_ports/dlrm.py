"""A DLRM whose port keeps all embeddings in one table and splits the first top layer."""

from itertools import pairwise

import torch
from torch import nn

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    generator,
    linear,
    own,
    scale_channel,
    scale_output,
    seeded,
)

COUNTS, WIDTH, BAG, ROWS = 13, 32, 4, (40, 17, 63, 25, 31, 52, 12)
FEATURES = len(ROWS) + 1
PAIRS = FEATURES * (FEATURES - 1) // 2


def perceptron(*widths):
    layers = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers)


class DotInteraction(nn.Module):
    def forward(self, dense, sparse):
        features = torch.stack([dense, *sparse], 1)
        rows, columns = torch.tril_indices(FEATURES, FEATURES, -1)
        return torch.cat([dense, torch.bmm(features, features.mT)[:, rows, columns]], 1)


class Reference(nn.Module):
    """Takes counts, bags of category numbers padded to one length, and the bags' true sizes."""

    def __init__(self):
        super().__init__()
        self.bot_l = perceptron(COUNTS, 96, 64, WIDTH)
        self.emb_l = nn.ModuleList(nn.EmbeddingBag(rows, WIDTH, mode="sum") for rows in ROWS)
        self.interaction = DotInteraction()
        self.top_l = perceptron(WIDTH + PAIRS, 96, 80, 48, 1)
        self.top_l[-1] = nn.Sigmoid()

    def forward(self, counts, categories, sizes):
        dense = self.bot_l(torch.log1p(counts))
        sparse = []
        for bag, numbers, size in zip(self.emb_l, categories.unbind(1), sizes.T, strict=True):
            used = torch.arange(BAG) < size[:, None]
            sparse.append(bag(numbers[used], size.cumsum(0) - size))
        return self.top_l(self.interaction(dense, sparse))


class Layer(nn.Module):
    """A linear layer, stored inputs first, and its ReLU."""

    def __init__(self, source, rectify=True):
        super().__init__()
        self.weight, self.bias, self.rectify = own(source.weight.T), own(source.bias), rectify

    def forward(self, x):
        x = torch.addmm(self.bias, x, self.weight)
        return x.relu() if self.rectify else x


class Numbers(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        self.layers = nn.Sequential(
            Layer(source[0]), Layer(source[2]), Layer(source[4], bug != "last_relu_missing")
        )
        self.shift = 3 if bug == "log_shift" else 1

    def forward(self, counts):
        return self.layers(torch.log(counts + self.shift))


class Pool(nn.Module):
    def __init__(self, bug):
        super().__init__()
        self.within = torch.le if bug == "bag_one_too_long" else torch.lt

    def forward(self, vectors, sizes):
        used = self.within(torch.arange(BAG), sizes[..., None])
        return (vectors * used[..., None]).sum(2)


class Categories(nn.Module):
    def __init__(self, sources, bug):
        super().__init__()
        weight = own(torch.cat([source.weight for source in sources]))
        self.table = nn.Embedding.from_pretrained(weight, freeze=False)
        rows = torch.tensor(ROWS) - (1 if bug == "offsets_from_last_row" else 0)
        self.register_buffer("starts", rows.cumsum(0) - rows)
        self.pool = Pool(bug)

    def forward(self, categories, sizes):
        return self.pool(self.table(categories + self.starts[:, None]), sizes)


class Pairs(nn.Module):
    """The dot product of every pair of features, without forming the full matrix."""

    def __init__(self, bug):
        super().__init__()
        lower = torch.tril_indices(FEATURES, FEATURES, -1)
        upper = torch.triu_indices(FEATURES, FEATURES, 1)
        self.register_buffer("pairs", upper if bug == "upper_triangle" else lower)

    def forward(self, features):
        return (features[:, self.pairs[0]] * features[:, self.pairs[1]]).sum(-1)


class Join(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        self.from_numbers = linear(source.weight[:, :WIDTH], source.bias)
        self.from_pairs = linear(
            source.weight[:, WIDTH:], source.bias if bug == "bias_in_both_halves" else None
        )

    def forward(self, numbers, pairs):
        return (self.from_numbers(numbers) + self.from_pairs(pairs)).relu()


class Ranker(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        top = reference.top_l
        self.categories = Categories(reference.emb_l, bug)
        self.numbers = Numbers(reference.bot_l, bug)
        self.pairs = Pairs(bug)
        self.join = Join(top[0], bug)
        self.score = nn.Sequential(Layer(top[2]), Layer(top[4]), Layer(top[6], rectify=False))

    def forward(self, counts, categories, sizes):
        pooled, numbers = self.categories(categories, sizes), self.numbers(counts)
        pairs = self.pairs(torch.cat([numbers[:, None], pooled], 1))
        return self.score(self.join(numbers, pairs)).sigmoid()


def make_port(reference, bug):
    port = Ranker(reference, bug)
    if bug == "one_percent":
        scale_output(port.score[0], 1.01)
    if bug == "one_channel":
        scale_channel(port.numbers.layers[1], 5, 1.3, axis=1)
    return port.eval()


def make_inputs():
    source = generator(907)
    counts = torch.randint(40, (2, COUNTS), generator=source).float()
    categories = torch.stack([torch.randint(rows, (2, BAG), generator=source) for rows in ROWS], 1)
    return [counts, categories, torch.randint(1, BAG + 1, (2, len(ROWS)), generator=source)]


PORT = Port(
    "dlrm",
    lambda: seeded(Reference, 807),
    make_port,
    make_inputs,
    {
        "offsets_from_last_row": Bug("categories", "Table offsets add up last rows, not sizes."),
        "bag_one_too_long": Bug("categories.pool", "Each short bag includes one padding entry."),
        "log_shift": Bug("numbers", "The counts are shifted by 3, not 1, before the logarithm."),
        "one_channel": Bug("numbers.layers.1", "Output channel 5 is 30% too large."),
        "last_relu_missing": Bug("numbers.layers.2", "The last bottom layer has no ReLU."),
        "upper_triangle": Bug("pairs", "Pairs are in the order of the upper triangle."),
        "bias_in_both_halves": Bug("join.from_pairs", "The split layer's bias is added twice."),
        "one_percent": Bug("score.0", "The output is 1% too large."),
    },
)
