"""Exported graphs as ports, with norms that are written out node by node, and quantised."""

import copy

import onnx
import pytest
import torch
from onnx import helper, numpy_helper, parser
from onnxruntime.quantization import quantize_dynamic
from port_support import Apply, Net, said
from torch import nn

from tensorprint.harness import check_port, run_model
from tensorprint.harness.run import open_model

pytestmark = [pytest.mark.framework, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

X = torch.randn(2, 12, 64, generator=torch.Generator().manual_seed(1))
X[0, 0, 0] = 300  # One scale for a whole activation is coarse if it has an outlier.


def network():
    torch.manual_seed(0)
    # Adding this epsilon changes no float32, so that node hands its input on.
    blocks = [(nn.LayerNorm(64, 1e-12), nn.Linear(64, 64), nn.Tanh()) for _ in range(3)]
    return nn.Sequential(nn.Linear(64, 64), *(layer for block in blocks for layer in block)).eval()


def export(model, path):
    torch.onnx.export(model, (X,), path, dynamo=False, opset_version=14)
    return path


def test_a_late_bug_is_not_blamed_on_the_first_norm(tmp_path):
    reference = network()
    port = copy.deepcopy(reference)
    check_port(export(port, tmp_path / "port.onnx"), reference, [X]).assert_ok()
    port[8].weight.data *= 1.01
    assert check_port(export(port, tmp_path / "port.onnx"), reference, [X]).culprit == "/8/MatMul"


@pytest.mark.parametrize(
    ("layer", "weight", "node"),
    [
        (nn.Linear(64, 64), "weight", "/1/MatMul"),
        (nn.Linear(64, 64), "bias", "/1/Add"),
        (nn.LayerNorm(64), "weight", "/1/Mul"),
        (nn.LayerNorm(64), "bias", "/1/Add_1"),
        (nn.GroupNorm(4, 12), "weight", "/1/Mul"),
        (nn.GroupNorm(4, 12), "bias", "/1/Add"),
    ],
)
def test_the_very_node_of_a_layer_that_is_written_out(layer, weight, node, tmp_path):
    reference = nn.Sequential(network()[0], layer, nn.GELU())
    for values in layer.parameters():
        nn.init.normal_(values)
    port = copy.deepcopy(reference)
    getattr(port[1], weight).data *= 1.05
    assert check_port(export(port, tmp_path / "port.onnx"), reference, [X]).culprit == node


def test_a_wrong_constant_is_blamed_on_the_node_that_reads_it(tmp_path):
    reference = nn.Sequential(network()[0], nn.GELU(), nn.Tanh())
    model = onnx.load(export(reference, tmp_path / "port.onnx"))
    root_of_two = next(node for node in model.graph.node if node.op_type == "Constant")
    wrong = numpy_helper.from_array(torch.tensor(1.4).numpy())
    root_of_two.attribute[0].CopyFrom(helper.make_attribute("value", wrong))
    assert check_port(model, reference, [X]).culprit == "/1/Div"


def parse(nodes):
    header = (
        '<ir_version: 9, opset_import: ["" : 18]> graph (float[2, 12, 64] x) => (float[a, b, c] y)'
    )
    return parser.parse_model(f"{header} {{ {nodes} }}")


def test_parts_that_are_joined_in_the_wrong_order():
    reference = nn.Sequential(Apply(lambda x: torch.cat([x.sin(), x.tanh()], -1)), nn.Softmax(-1))
    nodes = "s = Sin(x) t = Tanh(x) joined = Concat<axis = -1>({}) y = Softmax(joined)"
    check_port(parse(nodes.format("s, t")), reference, [X]).assert_ok()
    assert check_port(parse(nodes.format("t, s")), reference, [X]).culprit == "joined"


def test_a_missing_node_is_named():
    reference = nn.Sequential(nn.Tanh(), nn.Sigmoid(), nn.Softplus())
    result = check_port(parse("t = Tanh(x) y = Softplus(t)"), reference, [X])
    assert result.culprit == "y" and "another input: module 1 (Sigmoid)" in said(result)


def test_a_tensor_that_only_the_body_of_an_if_reads():
    body = "branch () => (float[2, 12, 64] {0}) {{ {0} = Sigmoid(first) }}"
    model = parse(f"""first = Sin(x)
        always = Constant<value = bool {{1}}>()
        y = If(always) <then_branch = {body.format("p")}, else_branch = {body.format("q")}>""")
    assert check_port(model, nn.Sequential(nn.Tanh(), nn.Sigmoid()), [X]).culprit == "first"


@pytest.mark.parametrize("per_channel", [False, True])
def test_quantised_activations_draw_no_culprit(tmp_path, per_channel):
    reference, path = network(), tmp_path / "quantised.onnx"
    quantize_dynamic(export(reference, tmp_path / "port.onnx"), path, per_channel=per_channel)
    result = check_port(path, reference, [X])
    assert (result.ok, result.culprit) == (False, None)
    assert "the port quantises its activations at" in said(result)


def save_with_external_data(model, path):
    """Save a model as a hub's cache holds it: each file is a link into a store elsewhere."""
    store = path.parent / "store"
    store.mkdir()
    onnx.save(model, store / path.name, save_as_external_data=True, size_threshold=0)
    for file in store.iterdir():
        (path.parent / file.name).symlink_to(file)
    return path


@pytest.mark.parametrize("is_quantised", [False, True])
def test_external_weights_are_read_through_links(is_quantised, tmp_path):
    reference = network()
    path = export(reference, tmp_path / "whole.onnx")
    if is_quantised:
        quantize_dynamic(path, path)
    model = onnx.load(path)
    model.graph.initializer.append(numpy_helper.from_array(X.numpy(), "unused"))
    split = save_with_external_data(model, tmp_path / "split.onnx")
    assert said(check_port(split, reference, [X])) == said(check_port(path, reference, [X]))
    assert said(run_model(split, [X])) == said(run_model(path, [X]))


def test_external_matrices_stay_out_of_the_message_which_may_not_pass_2_gb(tmp_path):
    model = onnx.load(export(network(), tmp_path / "whole.onnx"))
    opened = open_model(save_with_external_data(model, tmp_path / "split.onnx"))
    assert opened.with_every_layer()[0]._proto.ByteSize() < 64 * 64 * 4


def test_outputs_in_another_order_are_blamed_on_the_graph(tmp_path):
    port = nn.Sequential(Net(lambda net, x: (net.second(x), net.first(x))))
    reference = Net(lambda net, x: (net.first(x), net.second(x)))
    assert check_port(export(port, tmp_path / "port.onnx"), reference, [X]).culprit == ""


def test_a_graph_whose_nodes_are_listed_out_of_order(tmp_path):
    reference = network()
    port = copy.deepcopy(reference)
    port[5].weight.data *= 1.01
    model = onnx.load(path := export(port, tmp_path / "port.onnx"))
    model.graph.node.reverse()
    onnx.save(model, path)
    assert check_port(path, reference, [X]).culprit == "/5/MatMul"
