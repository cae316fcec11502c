"""`check_port` moves the blame to a tensor whose replacement makes the run agree again."""

import copy

import pytest
import torch
from port_support import Apply, judged, said
from torch import nn

from benchmarks.small_ports import PORTS
from tensorprint.harness import check_port, tap

pytestmark = pytest.mark.framework

CONFIRMATION = "With that in its place, the steps that follow agree again."


@pytest.mark.parametrize(
    ("name", "bug"),
    [
        ("baichuan", "geometric_slopes"),  # a table that resembles none of the reference's
        ("t5", "reversed_offsets"),  # a table that matches, but is transposed
        ("detr", "positions_in_values"),  # a right tensor, given to the wrong layer
        ("mobilebert", "skip_from_other_bottleneck"),  # a wrong second input
        ("fpn", "smoothed_map_passed_down"),  # one of two outputs that are the same tensor
        ("hifigan", "sum_for_mean"),  # a step that stops one op early
        ("hrnet", "maps_overwritten"),  # a step that passes on what its own wrong input caused
        ("nafnet", "depth_to_space_order"),  # a tensor that correlates with nothing
        ("clip", "transposed_weight"),  # a step long before the first tensor that shows its error
    ],
)
def test_the_step_that_supplied_the_tensor_is_blamed(name, bug):
    result = judged(check_port, name, bug)
    assert result.culprit == PORTS[name].bugs[bug].culprit
    assert CONFIRMATION in said(result)


@pytest.mark.parametrize(("name", "bug"), [("t5", "reversed_offsets"), ("hifigan", "sum_for_mean")])
def test_repairs_work_in_bfloat16(name, bug):
    assert judged(check_port, name, bug, torch.bfloat16).culprit == PORTS[name].bugs[bug].culprit


@pytest.mark.parametrize(
    ("name", "bug"),
    [
        ("gmlp", "gate_not_activated"),
        ("cohere", "rms_for_layer_norm"),
        ("gpt2", "missing_final_norm"),
    ],
)
def test_a_right_result_is_not_blamed_for_what_a_later_step_leaves_out(name, bug):
    assert judged(check_port, name, bug).culprit == PORTS[name].bugs[bug].culprit


def test_a_wrong_activation_is_not_repaired_by_giving_it_its_own_result():
    assert judged(check_port, "switch", "leaky_relu").culprit == "levels.2.feed.1"


def test_the_report_names_the_input_that_was_replaced():
    words = said(judged(check_port, "pvt", "context_before_norm"))
    assert "The tensor levels.1.2.shrink:in0 is" in words


def test_a_step_that_is_wrong_itself_gets_no_confirmation():
    result = judged(check_port, "llama", "one_channel")
    assert result.culprit == PORTS["llama"].bugs["one_channel"].culprit
    assert CONFIRMATION not in said(result)


def test_a_port_that_refuses_a_replacement_is_judged_and_left_as_it_was():
    torch.manual_seed(0)
    x, refusals = torch.randn(24, 64), []
    reference = nn.Sequential(
        *(f() for _ in range(4) for f in (lambda: nn.Linear(64, 64), nn.Tanh))
    )
    port, usual = copy.deepcopy(reference), reference[:3](x).detach()

    def picky(given):
        if not torch.allclose(given, usual, atol=1e-4):
            refusals.append(given)
            raise ValueError("unexpected input")
        return given.sin()

    port[3] = Apply(picky)
    assert check_port(port, reference, [x]).culprit == "3"
    assert not refusals  # Its input matches the reference's tensor of the same name.
    assert check_port(port, nn.Sequential(reference), [x]).culprit == "3"
    assert refusals
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in port.modules())


def test_a_port_may_have_taps_and_gives_no_warning(recwarn):
    torch.manual_seed(0)
    x = torch.randn(24, 64)
    reference = nn.Sequential(Apply(torch.cos), *(nn.Linear(64, 64) for _ in range(4)))
    port = copy.deepcopy(reference)
    port[0] = Apply(lambda x: tap("own form", x.cos() + 4) - 4)
    port[1] = Apply(torch.tanh)
    assert check_port(port, reference, [x]).culprit == "1"
    assert check_port(port, reference, [x], backward=True).culprit == "1"
    assert not recwarn


def test_the_reference_may_be_an_onnx_model(tmp_path):
    case = PORTS["hifigan"]
    reference, inputs = case.make_reference(), case.make_inputs()
    torch.onnx.export(reference, tuple(inputs), tmp_path / "reference.onnx", dynamo=False)
    port = case.make_port(reference, "sum_for_mean")
    assert CONFIRMATION in said(check_port(port, tmp_path / "reference.onnx", inputs))


@pytest.mark.parametrize(
    ("name", "bug"), [("beit", "no_attention_scale"), ("granite", "residual_scale_twice")]
)
def test_a_replacement_that_makes_up_for_a_later_fault_is_no_repair(name, bug):
    assert judged(check_port, name, bug).culprit == PORTS[name].bugs[bug].culprit
