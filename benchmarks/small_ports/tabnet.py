"""A TabNet whose port folds its batch norms, and so has a copy of the shared layers in each step."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_linear,
    generator,
    linear,
    own,
    seeded,
)

NUMBERS, CATEGORIES, EMBEDDED, DECISION, ATTENTION = 14, (5, 9, 7), 2, 16, 16
FEATURES, WIDTH = NUMBERS + EMBEDDED * len(CATEGORIES), DECISION + ATTENTION
STEPS, GAMMA, CLASSES = 3, 1.3, 7


class EmbeddingGenerator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embeddings = nn.ModuleList(nn.Embedding(count, EMBEDDED) for count in CATEGORIES)

    def forward(self, numbers: Tensor, labels: Tensor) -> Tensor:
        columns = [table(labels[:, i]) for i, table in enumerate(self.embeddings)]
        return torch.cat([numbers, *columns], 1)


class GLULayer(nn.Module):
    def __init__(self, fc: nn.Linear) -> None:
        super().__init__()
        self.fc, self.bn = fc, nn.BatchNorm1d(2 * WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        x = self.bn(self.fc(x))
        return x[:, :WIDTH] * x[:, WIDTH:].sigmoid()


class FeatTransformer(nn.Module):
    def __init__(self, shared: list[nn.Linear]) -> None:
        super().__init__()
        self.shared = nn.ModuleList(GLULayer(fc) for fc in shared)
        self.specifics = nn.ModuleList(
            GLULayer(nn.Linear(WIDTH, 2 * WIDTH, bias=False)) for _ in range(2)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.shared[0](x)
        for layer in (self.shared[1], *self.specifics):
            x = (x + layer(x)) * 0.5**0.5
        return x


class Sparsemax(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        x = x - x.amax(-1, keepdim=True)
        ordered = x.sort(descending=True).values
        sums = ordered.cumsum(-1) - 1
        support = (torch.arange(1, FEATURES + 1) * ordered > sums).sum(-1, keepdim=True)
        return (x - sums.gather(-1, support - 1) / support).clamp(min=0)


class AttentiveTransformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fc, self.bn = nn.Linear(ATTENTION, FEATURES, bias=False), nn.BatchNorm1d(FEATURES)
        self.selector = Sparsemax()

    def forward(self, prior: Tensor, x: Tensor) -> Tensor:
        return self.selector(self.bn(self.fc(x)) * prior)


class Reference(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        shared = [nn.Linear(inputs, 2 * WIDTH, bias=False) for inputs in (FEATURES, WIDTH)]
        self.embedder, self.initial_bn = EmbeddingGenerator(), nn.BatchNorm1d(FEATURES)
        self.initial_splitter = FeatTransformer(shared)
        self.feat_transformers = nn.ModuleList(FeatTransformer(shared) for _ in range(STEPS))
        self.att_transformers = nn.ModuleList(AttentiveTransformer() for _ in range(STEPS))
        self.final_mapping = nn.Linear(DECISION, CLASSES, bias=False)

    def forward(self, numbers: Tensor, labels: Tensor) -> Tensor:
        x = self.initial_bn(self.embedder(numbers, labels))
        prior, attention, total = torch.ones_like(x), self.initial_splitter(x)[:, DECISION:], 0
        for select, transform in zip(self.att_transformers, self.feat_transformers, strict=True):
            mask = select(prior, attention)
            prior, out = prior * (GAMMA - mask), transform(mask * x)
            total, attention = total + out[:, :DECISION].relu(), out[:, DECISION:]
        return self.final_mapping(total)


@torch.no_grad()
def make_reference() -> Reference:
    model, source = seeded(Reference, 13801), generator(13802)
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            module.weight *= 20
        # `seeded` does not take one-dimensional batch norms for norms.
        if isinstance(module, nn.BatchNorm1d):
            module.weight.uniform_(0.6, 1.4, generator=source)
            module.running_mean.normal_(0, 0.2, generator=source)
            module.running_var.uniform_(0.3, 1.2, generator=source)
    for transformer in model.feat_transformers:  # Masked features are small, and so are these.
        transformer.shared[0].bn.running_mean *= 0.2
        transformer.shared[0].bn.running_var *= 0.2**2
    return model


def folded(source: GLULayer | AttentiveTransformer, eps: float = 1e-5) -> nn.Linear:
    gain = source.bn.weight * (source.bn.running_var + eps).rsqrt()
    return linear(source.fc.weight * gain[:, None], source.bn.bias - gain * source.bn.running_mean)


class Columns(nn.Module):
    """Looks all the categories up in one table."""

    def __init__(self, source: EmbeddingGenerator, bug: str | None) -> None:
        super().__init__()
        self.table = own(torch.cat([table.weight for table in source.embeddings]))
        starts = torch.tensor([0, *CATEGORIES[:-1]])
        self.register_buffer("starts", starts if bug == "starts_not_summed" else starts.cumsum(0))

    def forward(self, numbers: Tensor, labels: Tensor) -> Tensor:
        return torch.cat([numbers, self.table[labels + self.starts].flatten(1)], 1)


class Rescale(nn.Module):
    def __init__(self, source: nn.BatchNorm1d, bug: str | None) -> None:
        super().__init__()
        self.gain, self.shift = own(source.weight), own(source.bias)
        self.mean, self.variance = own(source.running_mean), own(source.running_var)
        self.from_batch = bug == "batch_statistics"

    def forward(self, x: Tensor) -> Tensor:
        mean, variance = self.mean, self.variance
        if self.from_batch:
            variance, mean = torch.var_mean(x, 0, correction=0)
        return (x - mean) * (variance + 1e-5).rsqrt() * self.gain + self.shift


class Tower(nn.Module):
    """Gives the decision and what the next step attends with."""

    def __init__(self, source: FeatTransformer) -> None:
        super().__init__()
        self.units = nn.ModuleList(map(folded, (*source.shared, *source.specifics)))
        self.damping = 0.5**0.5

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        for index, unit in enumerate(self.units):
            gated = functional.glu(unit(x))
            x = (x + gated) * self.damping if index else gated
        return x[:, :DECISION].relu(), x[:, DECISION:]


class Simplex(nn.Module):
    """Sparsemax, whose threshold is the largest of those of all the possible supports."""

    def forward(self, x: Tensor) -> Tensor:
        sums = x.float().sort(descending=True).values.cumsum(-1)
        threshold = ((sums - 1) / torch.arange(1, FEATURES + 1)).amax(-1, keepdim=True)
        return (x - threshold).relu().to(x.dtype)


class Step(nn.Module):
    def __init__(self, select: AttentiveTransformer, transform: FeatTransformer) -> None:
        super().__init__()
        self.score, self.choose, self.tower = folded(select), Simplex(), Tower(transform)
        self.gamma = GAMMA

    def forward(self, x: Tensor, hint: Tensor, unused: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        mask = self.choose(self.score(hint) * unused)
        return *self.tower(x * mask), unused * (self.gamma - mask)


class Unrolled(nn.Module):
    def __init__(self, reference: Reference, bug: str | None) -> None:
        super().__init__()
        self.columns = Columns(reference.embedder, bug)
        self.rescale = Rescale(reference.initial_bn, bug)
        self.start = Tower(reference.initial_splitter)
        self.steps = nn.ModuleList(
            map(Step, reference.att_transformers, reference.feat_transformers)
        )
        self.classify = copy_linear(reference.final_mapping)
        self.start_decides = bug == "first_decision_counted"

    def forward(self, numbers: Tensor, labels: Tensor) -> Tensor:
        x = self.rescale(self.columns(numbers, labels))
        decision, hint = self.start(x)
        decisions, unused = [decision] if self.start_decides else [], torch.ones_like(x)
        for step in self.steps:
            decision, hint, unused = step(x, hint, unused)
            decisions.append(decision)
        return self.classify(torch.stack(decisions).sum(0))


def make_port(reference: Reference, bug: str | None) -> nn.Module:
    port = Unrolled(reference, bug)
    if bug == "wrong_gamma":
        for step in port.steps:
            step.gamma = 1.5
    if bug == "keras_epsilon":
        port.steps[0].tower.units[0] = folded(reference.feat_transformers[0].shared[0], 1e-3)
    if bug == "softmax_for_sparsemax":
        port.steps[1].choose = nn.Softmax(-1)
    if bug == "norm_shared_too":
        port.steps[1].tower.units[1] = folded(reference.initial_splitter.shared[1])
    if bug == "damping_not_rooted":
        port.steps[2].tower.damping = 0.5
    return port.eval()


def make_inputs() -> list[Tensor]:
    source = generator(14801)
    labels = [torch.randint(count, (24,), generator=source) for count in CATEGORIES]
    return [torch.randn(24, NUMBERS, generator=source), torch.stack(labels, 1)]


PORT = Port(
    "tabnet",
    make_reference,
    make_port,
    make_inputs,
    {
        "starts_not_summed": Bug("columns", "The third column's rows start at 9, not 14."),
        "batch_statistics": Bug("rescale", "It uses the batch's statistics, not the running ones."),
        "keras_epsilon": Bug(
            "steps.0.tower.units.0", "The norm is folded with epsilon 1e-3, not 1e-5."
        ),
        "wrong_gamma": Bug("steps.0", "The prior is relaxed by 1.5, not 1.3."),
        "softmax_for_sparsemax": Bug("steps.1.choose", "It is a softmax, not a sparsemax."),
        "norm_shared_too": Bug(
            "steps.1.tower.units.1", "The shared layer is folded with the first tower's norm."
        ),
        "damping_not_rooted": Bug(
            "steps.2.tower", "Residual sums are scaled by 0.5, not its root."
        ),
        "first_decision_counted": Bug("", "The tower before the steps adds to the decision too."),
    },
)
