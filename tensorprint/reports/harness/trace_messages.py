"""The fixed sentences of a port's report, by the kinds that `trace_records.py` defines."""

OUTPUT_NOTES = {
    "missing": "The port lacks the reference's output {expected}.",
    "surplus": "The port's output {actual} is nothing that the reference has.",
    "shape": (
        "The port's output {actual} has the shape {actual_shape}, where the reference's has"
        " {expected_shape}."
    ),
    "transposed": (
        "The port's output {actual} has the reference's values with their axes in another order:"
        " it is {actual_shape}, and the reference's {expected_shape}."
    ),
    "swapped": "The port's output {actual} holds the reference's {holds}, in place of {expected}.",
    "slice": (
        "The port's output {actual} is the slice {holds} of the reference's: neither all of it,"
        " nor the last token."
    ),
    "differs": "The port's output {actual} differs from the reference's {expected}.",
    "left wrong": "The port leaves other values in its {actual} than the reference does.",
    "unwritten": (
        "The reference writes to its {expected}, and the port has no such result to compare."
    ),
    "overwritten": "The port writes to its {actual}, which the reference leaves as it is.",
    "held": "The port does not return {expected} in the reference's form, so that was not compared.",
    "remembers": "Only the {actual} gives another result when it is called again.",
    "raises": "Only the {actual} raises an error when it is called again.",
    "no input gradients": (
        "A model sets requires_grad on its input, so the inputs' gradients were not compared."
    ),
    "extra": "The port also returns {actual}, which holds the reference's {expected}.",
    "padding": "The port's output {actual} differs from the reference's at padded tokens.",
    "part": "The port's {actual} is only a part of the reference's.",
    "unmatched": "Nothing in the reference matches {actual}, so that was not compared.",
    "no root": "The port's outputs were not recorded, so they were not compared.",
    "packed": "Only one model's output has rows for the padded tokens.",
    "only last token": "Of the port's output {actual}, only the last token was compared.",
    "last token": "Of the reference's output, only {expected} was compared.",
    "stops early": "The reference's result {expected} has no counterpart, and was not compared.",
    "goes on": (
        "The port's result {actual} comes after the reference's last tensor, and was not compared."
    ),
}
INCONCLUSIVE_REASONS = {
    "empty": "the {0}'s run holds no tensor. Was the model called inside `with record(...)`?",
    "no output": "the {0} returns no tensor, or only empty ones.",
    "small channel": (
        "channel {1} of the output {0} is far off, but so much smaller than the others that"
        " rounding could explain it. {advice}"
    ),
    "models": (
        "the runs hold different numbers of models, and the output {0} has no counterpart. Record"
        " the same models."
    ),
    "reordered": (
        "the port has the values of the reference's {0}, but in other places. Check a later call"
        " that reads them."
    ),
    "other values": (
        "the port's {0} seems to stand for a tensor such as the reference's {1}, but does not hold"
        " its values, or not in its order. Check a later call that reads it."
    ),
    "raises": (
        "the first call agrees, but the port raises an error when it is called again, where the"
        " reference goes on from its state."
    ),
    "overwrites": (
        "the first call agrees, but the port overwrites a weight or a buffer, so that its second"
        " call gives another result. The reference's does not."
    ),
    "sizes": "the port's {0} has another size than the reference's, and matches no part of it.",
    "unrepeatable": (
        "the {0} gives another result each time that it runs. Does it keep state in a global, a"
        " closure or `__slots__`, where that cannot be restored?"
    ),
    "calls": (
        "the port was called {0} times and the reference {1}. Record the same calls of both;"
        " decoding with a cache does not line up with one full pass."
    ),
    "loop": (
        "the runs part at {0}, whose calls number {1} in the port and {2} in the reference. A loop"
        " over the tokens does not line up with one full pass."
    ),
    "call order": (
        "the taps like {0} hold the outputs of the calls {1}. Is a step of the loop lost, repeated"
        " or out of order?"
    ),
    "inputs": "the two runs were given different inputs: the port's {0} is not the reference's {1}.",
    "upstream": (
        "the outputs agree, but the port's {0} is not the reference's {1}. Either a loss that is"
        " computed from that output has a wrong gradient, or the two backward passes start from"
        " different gradients, as when the outputs differ in shape."
    ),
    "unpaired": (
        "no tensor could be paired. Either the first step is wrong, or the two runs had different"
        " inputs; record the input too, to tell which."
    ),
    "near tie": (
        "the runs part at {0}, where rounding may have broken a near tie, as in a router. {advice}"
    ),
    "all NaN": (
        "the output {0} is all NaN in both runs. tp.show(trace) names the step where that begins."
    ),
    "all zero": (
        "the output {0} is all zeros in both runs, which shows nothing. Does the last layer still"
        " have its initial weights?"
    ),
    "too few": "only {0} of {1} tensors could be paired, too few to vouch for the port.",
    "ends": (
        "the runs end in different tensors: the port's {0} is not the reference's result {1}."
        " Record the same part of both, up to the output."
    ),
    "insensitive": (
        "the error grows step by step, until a gross one would pass for rounding. {advice}"
    ),
    "magnified": (
        "the runs part at {0}, which is either slightly wrong or magnifies rounding errors, as"
        " sharp attention does. {advice}"
    ),
    "imprecise": (
        "the port is right in float32, but far off in {0}, and no one step is to blame. Rounding may"
        " build up, or break near ties. Run more of it in float32."
    ),
    "quantised input": (
        "the runs part at {0}, which errs by more than its quantised weights explain. That is to be"
        " expected if it quantises its input too. Run the port with unquantised activations."
    ),
    "codes": (
        "the port quantises its activations at {0}, and does not agree again within what its weights"
        " explain. Run the port with unquantised activations."
    ),
    "TF32": (
        "the runs part at {0}, but by no more than TF32 explains, in which a GPU may multiply"
        " float32. Try check_port, or record with TF32 off, or allow it with noise={1}."
    ),
    "lucky draw": (
        "the outputs agree, but only the {0}'s depend on random numbers, as when a layer is skipped"
        " now and then. Call .eval() on it."
    ),
    "padding": (
        "the output {0} differs where attention_mask marks padding, but {1} and {2} both fit that"
        " mask. If the output's tokens are not the masked ones, give the two different lengths."
    ),
    "token axis": (
        "the output {0} differs only where attention_mask marks padding, if its last axis holds"
        " tokens. To tell, add a sequence that has no padding."
    ),
    "own mask": (
        "the output {0} differs where the port's attention_mask marks padding, but the reference"
        " was given no mask, so those tokens may be used. Give both the mask, or neither."
    ),
    "last padding": (
        "the port's output {0} is the reference's {1}, but in some sequences that position is"
        " padding. Take each one's last real token, or pad on the left."
    ),
    "padded NaN": (
        "the port's output {0} is NaN or inf at padded tokens, and the reference's is not. Multiplying it"
        " by the mask will not clear that. Is a row of its attention wholly masked?"
    ),
    "lost fill": (
        "the reference's output {1} seems to fill its padded tokens, as with 0 or -1e9, and the"
        " port's differs there. A sum, a softmax or an argmax over the tokens would differ."
    ),
    "rivals": (
        "the port's {0} and the reference's {1} have the same size and place, and match nothing."
        " If they are one result, the port is wrong. If not, leave one of them out."
    ),
    "own form": (
        "the outputs agree, and {0} is off, but the port may hold it in a form of its own. Check"
        " that step by itself, or use check_port."
    ),
    "unordered": (
        "the port goes wrong after the reference's {0}. Its tensors are sorted by name, so the first"
        " wrong one is not known. Number them in the order of the run, or use tap."
    ),
    "random": (
        "the {0} draws random numbers, as dropout does, and the outputs differ. Call .eval() on it,"
        " or pass the noise in as an input."
    ),
}
GRADIENT_GAPS = {
    "cut": "It passes no gradient on to its input, where the reference does.",
    "uncut": "It passes a gradient on to its input, where the reference passes none.",
    "detached": "One of its outputs has a gradient in only one of the models. Is it detached?",
    "lost": (
        "A weight of it gets no gradient, or only zeros, where the reference's gets one. Is it"
        " frozen or detached?"
    ),
    "surplus": (
        "A weight of it gets a gradient, where the reference's gets none. Does the reference freeze"
        " it, or detach its result?"
    ),
}

NONFINITE_ORIGINS = {
    "model input": "NaN or inf is already in {name}.",
    "gradient": "NaN or inf first arises in {step}, in the backward pass: in {name}.",
    "own code": "NaN or inf first arises in {step}, in its own code, before {name}.",
    "weight": "NaN or inf first arises in {step}, whose weight {name} already holds it.",
    "finite inputs": "NaN or inf first arises in {step}, from finite inputs.",
    "no inputs": "NaN or inf first arises in {step}.",
}
