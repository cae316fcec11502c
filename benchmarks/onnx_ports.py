"""`check_port` on ONNX exports of the small networks, each with one node changed at random."""

import collections
import io
import itertools
import random

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper
from torch.utils._pytree import tree_leaves

from benchmarks.small_ports import NEWEST, PORTS
from tensorprint.harness import check_port

BUGS_PER_NETWORK = 4
MIN_EFFECT = 1e-4  # A change that moves the output by less may be no bug at all.
OTHER_OP = {
    "Add": "Sub",
    "Sub": "Add",
    "Div": "Mul",
    "Relu": "Elu",
    "Sigmoid": "HardSigmoid",
    "Tanh": "Softsign",
    "Erf": "Tanh",
    "Softmax": "LogSoftmax",
    "ReduceMean": "ReduceSum",
    "Cos": "Sin",
}
SKIPPED_OPS = ("Add", "Gelu", "LayerNormalization", "Mul", "Relu", "Softmax", "Tanh")


def export(model, inputs):
    return torch.onnx.export(model, tuple(inputs), verbose=False).model_proto


def export_for_old_runtimes(model, inputs):
    """In opset 14, a norm or a GELU takes several nodes."""
    torch.onnx.export(model, tuple(inputs), file := io.BytesIO(), dynamo=False, opset_version=14)
    return onnx.load_from_string(file.getvalue())


def change_op(graph, node):
    node.op_type = OTHER_OP.get(node.op_type, node.op_type)


def change_constant(graph, node):
    """Give the node its own copy of a float weight or constant, 5% too large."""
    constants = {x.name: x for x in graph.initializer}
    constants |= {x.output[0]: x.attribute[0].t for x in graph.node if x.op_type == "Constant"}
    for position, name in enumerate(node.input):
        if name in constants and constants[name].data_type == onnx.TensorProto.FLOAT:
            values = numpy_helper.to_array(constants[name]) * np.float32(1.05)
            graph.initializer.append(numpy_helper.from_array(np.asarray(values), "changed"))
            node.input[position] = "changed"
            return


def swap_inputs(graph, node):
    if node.op_type in ("Concat", "Sub", "Div"):
        node.input[:] = reversed(node.input[:])


def change_attribute(graph, node):
    wrong = {"Softmax": ("axis", -2), "LayerNormalization": ("epsilon", 0.01)}
    wrong |= {"Gelu": ("approximate", "tanh"), "LeakyRelu": ("alpha", 0.3)}
    for attribute in node.attribute:
        if attribute.name == wrong.get(node.op_type, [""])[0]:
            attribute.CopyFrom(helper.make_attribute(*wrong[node.op_type]))


def skip_node(graph, node):
    """Make the node read the input of the node before it. The label is this reader."""
    for earlier in graph.node:
        if earlier.op_type in SKIPPED_OPS and node.input and node.input[0] in earlier.output:
            node.input[0] = earlier.input[0]
            return


CHANGES = (change_op, change_constant, swap_inputs, change_attribute, skip_node)


def run(model, inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    feeds = {x.name: value.numpy() for x, value in zip(session.get_inputs(), inputs, strict=True)}
    return session.run(None, feeds)[0]


def is_altered(output, right):
    return not np.linalg.norm(output - right) <= MIN_EFFECT * np.linalg.norm(right)


def plant_bugs(correct, inputs, seed):
    """Yield models with one changed node that alters the output, with the change and the node."""
    rng, right = random.Random(seed), run(correct, inputs)
    for _ in range(BUGS_PER_NETWORK * 100):
        model = onnx.ModelProto()
        model.CopyFrom(correct)
        node = rng.choice(model.graph.node)
        change = rng.choice(CHANGES)
        change(model.graph, node)
        if model == correct:
            continue
        try:
            output = run(model, inputs)
        except Exception:  # ONNX Runtime's errors have no common base.
            continue
        if output.shape == right.shape and is_altered(output, right):
            yield model, change.__name__, node.name


def score(exporter, ports):
    counts = collections.Counter()
    for port in ports:
        reference, inputs = port.make_reference(), port.make_inputs()
        try:
            correct = exporter(reference, inputs)
            output = run(correct, inputs)
        except Exception:  # Each exporter lacks some ops.
            continue
        with torch.no_grad():
            expected = tree_leaves(reference(*inputs))[0].numpy()
        if is_altered(output, expected):
            print(f"{port.name} is exported wrongly: {check_port(correct, reference, inputs)!r}")
            continue
        counts.update(networks=1, passed=int(check_port(correct, reference, inputs).ok))
        bugs = plant_bugs(correct, inputs, port.name)
        for model, _, node in itertools.islice(bugs, BUGS_PER_NETWORK):
            result = check_port(model, reference, inputs)
            others = [x for found in result.findings for x in found.details.get("unchecked", ())]
            counts.update(
                bugs=1,
                caught=int(not result.ok),
                located=int(result.culprit == node),
                named=int(node in (result.culprit, *others)),
            )
    print(f"{exporter.__name__}: {dict(counts)}")


def main() -> None:
    for exporter in (export, export_for_old_runtimes):
        score(exporter, [PORTS[name] for name in NEWEST])
