"""Quantised files are read right, or refused; and ordinary ones are not called damaged."""

import gguf
import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from safetensors.torch import save_file, save_model
from torch import nn

import tensorprint as tp
from tensorprint.sources.readers.onnx import external_files

# Each test works in a folder of its own.
pytestmark = [pytest.mark.framework, pytest.mark.usefixtures("cli")]
E4M3, KINDS = torch.float8_e4m3fn, gguf.GGMLQuantizationType
ONE, MARK = torch.tensor(1.0), torch.tensor(list(b'{"format": "nvfp4"}'), dtype=torch.uint8)


def full(shape, dtype, value=1):
    return torch.full(shape, value).to(dtype)


def loaded(tensors, metadata=None):
    save_file({name: each.clone() for name, each in tensors.items()}, "m.safetensors", metadata)
    return tp.load("m.safetensors", dequantize=True)


def write_gguf(path, tensors):
    writer = gguf.GGUFWriter(path, "llama")
    for name, (stored, kind) in tensors.items():
        writer.add_tensor(name, stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


FP8, INT8 = full((128, 128), E4M3), full((128, 128), torch.int8)
PAIRS, INT32 = full((128, 64), torch.uint8, 0x22), full((128, 16), torch.int32)
NVFP4 = {"l.weight": PAIRS, "l.weight_scale": full((128, 8), E4M3), "l.weight_scale_2": ONE * 2}
BY_ROW = torch.ones(128)
UNKNOWN = {
    "ComfyUI's NVFP4": NVFP4 | {"l.comfy_quant": MARK},
    "ComfyUI's int8": {"l.weight": INT8, "l.weight_scale": BY_ROW, "l.comfy_quant": MARK},
    "ComfyUI's old fp8": {"l.weight": FP8, "l.scale_weight": ONE},
    "DeepSeek's own": {"l.weight": FP8, "l.scale": ONE},
    "bitsandbytes' int8": {"l.weight": INT8, "l.SCB": BY_ROW},
    "bitsandbytes' NF4": {"l.weight": PAIRS, "l.weight.absmax": BY_ROW},
    "the same, stored as floats": {"l.weight": full((8, 1), torch.bfloat16), "l.weight.absmax": ONE},
    "GPTQ": {"l.qweight": INT32, "l.scales": BY_ROW, "l.qzeros": INT32},
    "MLX": {"l.weight": INT32, "l.scales": BY_ROW, "l.biases": BY_ROW},
    "packed in int32": {"l.weight_packed": INT32, "l.weight_scale": BY_ROW},
    "packed in int8": {"l.weight_packed": INT8, "l.weight_scale": BY_ROW},
    "quanto": {"l.weight._data": INT8, "l.weight._scale": BY_ROW},
    "a zero point": {"l.weight": INT8, "l.weight_scale": ONE, "l.weight_zero_point": ONE},
    "AWQ's smoothing": NVFP4 | {"l.pre_quant_scale": BY_ROW},
    "another's second scale": {"l.weight": FP8, "l.weight_scale": ONE, "l.weight_global_scale": ONE},
    "two scales": {"l.weight": FP8, "l.weight_scale": ONE, "l.weight_scale_inv": ONE},
    "swizzled": NVFP4 | {"l.weight_scale": full((32, 32), E4M3)},
    "MXINT8": {"l.weight": INT8, "l.weight_scale": full((128, 4), torch.uint8, 127)},
    "bytes for 16 values": {"l.weight": PAIRS, "l.weight_scale": full((128, 8), torch.uint8)},
    "packed scales": {"l.weight": FP8, "l.weight_scale": full((128, 1), torch.int32)},
    "a square kernel": {"l.kernel": INT8, "l.kernel_scale": BY_ROW},
    "activations": {"input_q": INT8, "input_scale": ONE},
    "two trees": {"codes.l1": INT8, "scales.l1": ONE},
}  # fmt: skip


@pytest.mark.parametrize("layout", UNKNOWN)
def test_codes_in_an_unknown_layout_are_refused(layout):
    with pytest.raises(tp.TensorPrintError, match=r"call tp\.dequantize\(file\["):
        dict(loaded(UNKNOWN[layout]))


def test_the_metadata_of_comfyui_marks_its_layout_too():
    with pytest.raises(tp.TensorPrintError, match="ComfyUI"):
        loaded(NVFP4, {"_quantization_metadata": "{}"})["l.weight"]


@pytest.mark.parametrize(
    "tensors",
    [
        NVFP4 | {"l.input_scale": ONE, "k_proj.k_scale": ONE},
        NVFP4 | {"l.weight_scale": full((128, 8), E4M3).view(torch.uint8)},
        {"l.weight": FP8, "l.weight_scale": ONE * 2, "l.comfy_quant": MARK},
        {
            "l.weight": INT8,
            "l.weight_scale": BY_ROW * 2,
            "l.input_zero_point": full((1,), torch.int8),
        },
    ],
)
def test_known_layouts_are_joined_whatever_else_their_layer_has(tensors):
    tp.assert_equal(dict(loaded(tensors))["l.weight"], np.full((128, 128), 2, "f4"))


def test_what_is_no_code_is_left_alone():
    tensors = {
        "a.index": full((4, 4), torch.int64),
        "a.mask": full((4,), torch.bool),
        "a.logit_scale": ONE,
    }
    tensors |= {"b.weight": FP8, "b.input_scale": ONE, "c.weight": BY_ROW, "c.scale": ONE}
    tp.assert_equal(loaded(tensors), tensors)


def test_the_block_fp8_of_model_optimizer():
    scales = torch.arange(6.0).reshape(2, 3)
    tensors = {"l.weight": full((256, 384), E4M3), "l.weight_scale": scales.reshape(2, 1, 3, 1)}
    tp.assert_equal(loaded(tensors)["l.weight"], torch.kron(scales, torch.ones(128, 128)))


@pytest.mark.parametrize(
    ("scales", "words"),
    [(full((32, 32), E4M3), "swizzled"), (full((128, 8), torch.uint8), "e4m3 in NVFP4")],
)
def test_dequantize_does_not_guess(scales, words):
    with pytest.raises(tp.TensorPrintError, match=words):
        tp.dequantize(PAIRS, scales, dtype="float4_e2m1fn")


@pytest.mark.parametrize("scale", [[0.25], [1, 2, 3, 4]])
def test_the_second_scale_of_nvfp4_in_gguf(rng, scale):
    stored, scale = rng.integers(1, 120, (4, 4, 36), np.uint8), np.float32(scale)
    tensors = {"e.weight": (stored, KINDS.NVFP4), "e.scale": (scale, None)}
    write_gguf("m.gguf", tensors | {"e.input_scale": (scale, None)})
    wanted = gguf.dequantize(stored, KINDS.NVFP4) * scale[:, None, None]
    tp.assert_equal(
        tp.load("m.gguf", dequantize=True), {"e.weight": wanted, "e.input_scale": scale}
    )


@pytest.mark.parametrize(
    "kind", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4", "TQ1_0", "TQ2_0"]
)
def test_a_gguf_is_allowed_the_range_of_its_original(cli, rng, kind):
    weight = (rng.standard_t(4, (16, 256)) * np.geomspace(1e-7, 1, 16)[:, None]).astype("f4")
    np.savez("original.npz", w=weight)
    for factor, status in ((1, 0), (100, 1), (0, 1)):
        write_gguf(
            path := f"{factor}.gguf",
            {"w": (gguf.quantize(weight * factor, KINDS[kind]), KINDS[kind])},
        )
        assert cli("diff", path, "original.npz", "--by-value", "--quiet")[0] == status


def test_an_inverted_scale_fails(cli):
    weight = torch.randn(64, 128) / 50
    save_file({"w": weight}, "e.safetensors")
    for scale, status in ((weight.abs().max() / 448, 0), (448 / weight.abs().max(), 1)):
        save_file({"w": (weight / scale).to(E4M3), "w_scale_inv": scale}, "a.safetensors")
        assert (
            cli("diff", "a.safetensors", "e.safetensors", "--dequantize", "--by-value")[0] == status
        )


def test_a_tied_weight_is_there(cli):
    model = nn.ModuleDict({"embed": nn.Embedding(10, 4), "head": nn.Linear(4, 10, bias=False)})
    model.head.weight = model.embed.weight
    save_model(model, "m.safetensors", {"best": "embed.weight"})
    tp.assert_equal(tp.load("m.safetensors"), model.state_dict())
    torch.save(model.state_dict() | {"head.weight": torch.ones(10, 4)}, "untied.pt")
    status, out, _ = cli("diff", "m.safetensors", "untied.pt")
    assert status == 1 and "First difference: head.weight" in out


A, B = np.float32([1, 2]), np.float32([3, 4, 5])


def message(path, value):
    with open(path, "wb") as file:
        file.write(value.SerializeToString())
    return path


@pytest.mark.parametrize("name", ["out", None])
@pytest.mark.parametrize(
    ("write", "value", "wanted"),
    [
        (numpy_helper.from_list, [A, B], {"0": A, "1": B}),
        (numpy_helper.from_list, [[A], [B, A]], {"0.0": A, "1.0": B, "1.1": A}),
        (numpy_helper.from_list, [[A], []], {"0.0": A, "1.(empty)": np.zeros(0, bool)}),
        (numpy_helper.from_optional, A, {"0": A}),
        (numpy_helper.from_optional, [A, B], {"0.0": A, "0.1": B}),
        (numpy_helper.from_optional, None, {"(empty)": np.zeros(0, bool)}),
        (numpy_helper.from_dict, {np.int64(7): A, np.int64(9): B}, {"7": A, "9": B}),
    ],
)
def test_the_containers_of_onnx_are_trees(write, value, wanted, name):
    tp.assert_equal(tp.load(message("x.pb", write(value, name))), wanted)


def test_sequences_differ_in_values_and_in_length(cli):
    paths = [
        message(f"{n}.pb", numpy_helper.from_list(each, "s"))
        for n, each in enumerate(([], [A], [A, A], [A, A + 1]))
    ]
    for left in paths:
        assert [cli("diff", left, right)[0] for right in paths] == [int(left != p) for p in paths]


@pytest.mark.parametrize("dtype", ["f4", "u1", "i1", "u2", "i2", "i4", "i8"])
@pytest.mark.parametrize("shape", [(), (0,), (1,), (2, 3)])
def test_no_tensor_is_taken_for_a_container(dtype, shape):
    values = np.zeros(shape, dtype)
    raw = numpy_helper.from_array(values)
    for tensor in (raw, helper.make_tensor("", raw.data_type, shape, values.ravel())):
        tensor.ClearField("name")
        tp.assert_equal(tp.load(message("x.pb", tensor)), values)


def test_a_model_names_its_external_files(tmp_path):
    tensors = [numpy_helper.from_array(A, name) for name in "ab"]
    model = helper.make_model(helper.make_graph([], "g", [], [], tensors))
    options = {"all_tensors_to_one_file": False, "size_threshold": 0}
    onnx.save(model, path := tmp_path / "m.onnx", save_as_external_data=True, **options)
    assert external_files(path) == {tmp_path / "a", tmp_path / "b"}
