"""The records that comparing two traces produces. `traces.py` turns them into a report."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

from tensorprint.reports.comparison.records import Leaf

# The port passes no gradient to an input ("cut") or a weight ("lost") where the reference does, or
# the other way round ("uncut" and "surplus"). Or an output is "detached" in one model alone.
GradientGap = Literal["cut", "uncut", "lost", "surplus", "detached"]


class Pairing(NamedTuple):
    """A tensor of the port, and the tensor of the reference that it corresponds to."""

    actual: str
    expected: str  # The parts of a fused tensor are joined by " | ".
    error: float  # the relative L2 error
    ok: bool  # whether rounding explains the error


class Label(NamedTuple):
    """How a report refers to a step (by its path) or to a tensor (by its name)."""

    name: str
    kind: str = ""  # the class of the step's module


class MatchedInput(NamedTuple):
    """The culprit's input, which matches a tensor of the reference."""

    error: float
    counterpart: Label


class Culprit(NamedTuple):
    """The step that goes wrong, and the evidence against it."""

    step: Label
    number: int  # its position among all steps, from 1
    call: int = 1  # its position among the calls of the same module, from 1
    # The step's first wrong tensor, and what that tensor should have been.
    tensor: str = ""
    is_output: bool = True  # False if the step passes the tensor to one of its children
    pairing: Pairing | None = None
    counterpart: Label | None = None
    median_row_error: float = 0
    reordered: bool = False  # whether tokens or channels were reordered to pair the tensors
    has_odd_weights: bool = False  # whether its weights are unlike the other layers'
    matched_input: MatchedInput | None = None
    # For a fault in the step's own code: the children that run just before and just after it.
    previous_child: Label | None = None
    next_child: Label | None = None
    # For right values in a wrong layout: the column ranges that are out of place, if known.
    misordered_columns: tuple[range, ...] | None = None
    is_weight_shared: bool = False  # whether the tensor is the gradient of a weight that is tied
    expected_input: Label | None = None  # what the reference gives its `next_child`, or its node
    unchecked: tuple[Label, ...] = ()  # other steps that could be to blame
    is_repaired: bool = False  # whether the next tensors agree once `counterpart` replaces `tensor`


class OutputNote(NamedTuple):
    """A way in which a model's output differs from the reference's, or was not compared."""

    kind: Literal[
        "missing",
        "surplus",
        "shape",
        "transposed",
        "swapped",
        "slice",
        "differs",  # text, or a tensor inside a returned object, which has no activation to blame
        "held",  # a tensor inside a returned object that only the reference has
        "left wrong",  # an input or a buffer that both models write to
        "unwritten",  # one that only the reference writes to
        "overwritten",  # an input that only the port writes to
        "reordered",  # one that both write to, in different orders
        "other values",  # a cache or buffer in a form of its own, which holds none of the reference's
        "remembers",  # only one model gives another result at its second call
        "raises",  # only one model raises an error at its second call
        "no input gradients",  # a model refuses inputs that require grad
        "extra",  # a surplus output whose values the reference has
        "padding",  # an output that differs only at padded tokens
        "padded NaN",  # one that is NaN there, in the port alone
        "lost fill",  # one that only the reference fills there with a value such as -1e9
        "part",  # a tap that is smaller than its namesake
        "sizes",  # one that matches nothing, and has another size than its namesake
        "unmatched",  # the taps that match nothing
        "rivals",  # a tap that matches nothing, where the reference has such a one of its size
        "no root",  # the port's outputs were not recorded
        "packed",  # only one model's output has rows for the padded tokens
        "token axis",  # one that would differ only there, if its last axis holds tokens
        "last token",
        "call order",  # a loop's taps do not follow the calls, whose numbers are in `expected`
        "only last token",  # the reference's tap keeps only the last token
        "last padding",  # the port keeps the last position, which is padding in some sequences
        "stops early",
        "goes on",
        "ends",  # the runs end in different tensors, and that may be a bug
    ]
    actual: str
    expected: str
    shapes: Sequence[tuple[int, ...]] = ()  # the port's and the reference's
    holds: str = ""  # the tensor of the reference whose values the output really has


class Inconclusive(NamedTuple):
    """The reason why two runs get no verdict."""

    kind: Literal[
        "empty",  # a run has no tensors
        "no output",  # a model returns no tensor, or only empty ones
        "calls",  # the models were called different numbers of times
        "loop",  # one model calls a module once, and the other several times
        "call order",  # a loop's taps do not follow the calls at even steps
        "inputs",  # the models were given different inputs
        "upstream",  # the backward passes start from different gradients
        "unpaired",  # no tensor of the port matches one of the reference
        "near tie",  # the runs diverge at a choice that rounding may have changed
        "all NaN",  # an output is NaN in both runs
        "all zero",  # an output is 0 in both runs, whatever came before it
        "small channel",  # a channel of an output is far off, but below the rounding of the others
        "sizes",  # a tap and its namesake have different sizes
        "models",  # one of several models has no counterpart
        "reordered",  # both models write the same values to a tensor, in different orders
        "other values",  # a cache or buffer in a form of its own holds none of the reference's
        "overwrites",  # only the port changes its own weights, and so its result
        "raises",  # the port raises an error at its second call, and the reference carries on
        "too few",  # too few tensors match to call the port right
        "ends",  # the recordings stop at different places
        "insensitive",  # a gross error would have passed for rounding
        "magnified",  # a step errs a few times more than usual, as some correct ones do
        "imprecise",  # the port is right in float32, and far off in its own dtype
        "quantised input",  # a layer with quantised weights errs as if its input were quantised
        "codes",  # the first doubtful tensor holds quantised activations
        "TF32",  # the error is no larger than a GPU's TF32 arithmetic explains
        "random",  # a model draws random numbers
        "lucky draw",  # the outputs agree, but random numbers can change those of one model
        "padding",  # an output differs at padded tokens, and the mask may be another input's
        "token axis",  # the same, and the output's last axis may hold tokens or channels
        "own mask",  # an output differs at padded tokens, and only the port has a mask
        "last padding",  # the port keeps the last position, which is padding in some sequences
        "padded NaN",  # an output is NaN at padded tokens, in the port alone
        "lost fill",  # only the reference fills an output's padded tokens with -1e9 or the like
        "rivals",  # each run has a tap that matches nothing, of one size and at one place
        "own form",  # the outputs agree, and a tensor is off that the port may hold in another form
        "unordered",  # the port's tensors are in the order of their names
        "unrepeatable",  # a model gives another result when it runs again
    ]
    details: tuple[str | int, ...] = ()  # the names or counts that the report mentions


class Experiment(NamedTuple):
    """What `check_port` ran, and which of its runs found the fault.

    Widening runs every op in float32. Jittering perturbs a buffer by its rounding error.
    """

    dtype: str  # the narrowest type in which the port computes
    found_by: Literal[
        "widening",
        "a clamp",
        "rounded integers",
        "running as it is",
        "jittering a buffer",
        "magnified rounding",
    ] = "widening"
    unwidened: tuple[tuple[str, str], ...] = ()  # "port" or "reference", and what prevented it
    rounded: tuple[str, ...] = ()  # the buffers, or the tensor, whose rounding is to blame
    is_narrow_run_inconclusive: bool = False  # whether the port in its own dtype got no verdict
    has_rounded_weights: bool = False  # whether a float32 port holds weights or inputs in 16 bits
    narrow_error: float = 0  # of its outputs in its own dtype, against those in float32


class TraceRun(NamedTuple):
    """Everything that was learned by comparing two traces."""

    steps: int  # in the port
    tensors: int  # distinct ones, in the port
    pairs: tuple[Pairing, ...]
    precision: str  # of the less precise side
    culprit: Culprit | None = None
    inconclusive: Inconclusive | None = None
    output_faults: tuple[OutputNote, ...] = ()
    remarks: tuple[OutputNote, ...] = ()  # what was left uncompared, although the port agrees
    sensitivity: float | None = None
    nans: int = 0  # elements of the outputs that are NaN in both runs
    is_padded: bool = False  # whether an attention_mask excluded any positions
    # "one side": only one of the runs has gradients at all.
    gradients: Literal["agree", "wrong", "one side"] | GradientGap | None = None
    # The steps whose weights' gradients were not compared.
    unchecked_gradients: tuple[str, ...] = ()
    experiment: Experiment | None = None
    is_corrected: bool = False  # whether the rounding of the port's weights was subtracted
    leaf: Leaf | None = None  # the elementwise comparison of the culprit's tensor

    @property
    def ok(self) -> bool:
        return self.culprit is None and self.inconclusive is None

    @property
    def has_wrong_gradients(self) -> bool:
        return self.gradients not in (None, "agree", "one side")


class NonfiniteOrigin(NamedTuple):
    """The place in one trace where NaN or inf first appears."""

    kind: Literal["model input", "gradient", "own code", "weight", "finite inputs", "no inputs"]
    step: Label
    name: str  # of the tensor; or of the next child for "own code", or of the weight for "weight"
