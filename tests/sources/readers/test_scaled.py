import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import tensorprint as tp

pytestmark = pytest.mark.framework

E4M3, KINDS = torch.float8_e4m3fn, gguf.GGMLQuantizationType
ONE, MARK = torch.tensor(1.0), torch.tensor(list(b'{"format": "nvfp4"}'), dtype=torch.uint8)


def full(shape, dtype, value=1):
    return torch.full(shape, value).to(dtype)


def save_and_dequantize(tensors, metadata=None):
    save_file({name: each.clone() for name, each in tensors.items()}, "m.safetensors", metadata)
    return tp.load("m.safetensors", dequantize=True)


def write_gguf_blocks(path, tensors):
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


def test_gpt_oss_against_the_dequantiser_of_transformers(cli):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    torch.manual_seed(0)
    blocks = torch.randint(0, 256, (2, 6, 3, 16), dtype=torch.uint8)
    scales = torch.randint(120, 130, (2, 6, 3), dtype=torch.uint8)
    save_file(
        {"proj_blocks": blocks, "proj_scales": scales, "bias": torch.ones(2)}, "q.safetensors"
    )
    wanted = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    tp.assert_equal(tp.load("q.safetensors", dequantize=True)["proj"].transpose(0, 2, 1), wanted)
    save_file({"proj": wanted.transpose(1, 2).contiguous(), "bias": torch.ones(2)}, "f.safetensors")
    assert cli("diff", "q.safetensors", "f.safetensors", "--dequantize")[0] == 0


def test_mxfp4_against_the_dequantiser_of_gguf(rng):
    stored = gguf.quantize(rng.normal(size=(3, 32)).astype("f4"), gguf.GGMLQuantizationType.MXFP4)
    # ggml splits a block in halves.
    codes = np.concatenate([stored[:, 1:] & 15, stored[:, 1:] >> 4], axis=1)
    packed = torch.from_numpy(codes[:, ::2] | codes[:, 1::2] << 4).view(torch.float4_e2m1fn_x2)
    tp.assert_equal(
        tp.dequantize(packed, stored[:, :1]),
        gguf.dequantize(stored, gguf.GGMLQuantizationType.MXFP4),
    )


def test_fp8_blocks_against_the_dequantiser_of_transformers(tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    torch.manual_seed(0)
    weight, scales = torch.randn(256, 384).to(torch.float8_e4m3fn), torch.rand(2, 3)
    save_file({"l.weight": weight, "l.weight_scale_inv": scales}, tmp_path / "q.safetensors")
    wanted = Fp8Dequantize(None)._dequantize_one(weight, scales)
    tp.assert_close(
        tp.load(tmp_path / "q.safetensors", dequantize=True),
        {"l.weight": wanted},
        check_dtype=False,
    )


@pytest.mark.parametrize(
    ("values", "second", "factor"),
    [("weight", "weight_scale_2", 4), ("weight_packed", "weight_global_scale", 0.25)],
)
def test_the_second_scale_of_nvfp4_multiplies_or_divides_by_its_name(
    tmp_path, values, second, factor
):
    tensors = {
        values: torch.full((2, 8), 0x72, dtype=torch.uint8),
        "weight_scale": torch.full((2, 1), 2.0).to(torch.float8_e4m3fn),
        second: torch.tensor(4.0),
        "layer": torch.ones(2),
        "layer_scale": torch.ones(2),
    }
    save_file(tensors, tmp_path / "q.safetensors")
    model = tp.load(tmp_path / "q.safetensors", dequantize=True)
    assert sorted(model) == ["layer", "layer_scale", "weight"]
    assert model["weight"][1].tolist() == [2 * factor, 12 * factor] * 8


@pytest.mark.usefixtures("cli")
@pytest.mark.parametrize("layout", UNKNOWN)
def test_codes_in_an_unknown_layout_are_refused(layout):
    with pytest.raises(tp.TensorPrintError, match=r"call tp\.dequantize\(file\["):
        dict(save_and_dequantize(UNKNOWN[layout]))


@pytest.mark.usefixtures("cli")
def test_the_metadata_of_comfyui_marks_its_layout_too():
    with pytest.raises(tp.TensorPrintError, match="ComfyUI"):
        save_and_dequantize(NVFP4, {"_quantization_metadata": "{}"})["l.weight"]


@pytest.mark.usefixtures("cli")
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
    tp.assert_equal(dict(save_and_dequantize(tensors))["l.weight"], np.full((128, 128), 2, "f4"))


@pytest.mark.usefixtures("cli")
def test_what_is_no_code_is_left_alone():
    tensors = {
        "a.index": full((4, 4), torch.int64),
        "a.mask": full((4,), torch.bool),
        "a.logit_scale": ONE,
    }
    tensors |= {"b.weight": FP8, "b.input_scale": ONE, "c.weight": BY_ROW, "c.scale": ONE}
    tp.assert_equal(save_and_dequantize(tensors), tensors)


@pytest.mark.usefixtures("cli")
def test_the_block_fp8_of_model_optimizer():
    scales = torch.arange(6.0).reshape(2, 3)
    tensors = {"l.weight": full((256, 384), E4M3), "l.weight_scale": scales.reshape(2, 1, 3, 1)}
    tp.assert_equal(
        save_and_dequantize(tensors)["l.weight"], torch.kron(scales, torch.ones(128, 128))
    )


@pytest.mark.usefixtures("cli")
@pytest.mark.parametrize(
    ("scales", "words"),
    [(full((32, 32), E4M3), "swizzled"), (full((128, 8), torch.uint8), "e4m3 in NVFP4")],
)
def test_dequantize_does_not_guess(scales, words):
    with pytest.raises(tp.TensorPrintError, match=words):
        tp.dequantize(PAIRS, scales, dtype="float4_e2m1fn")


@pytest.mark.usefixtures("cli")
@pytest.mark.parametrize("scale", [[0.25], [1, 2, 3, 4]])
def test_the_second_scale_of_nvfp4_in_gguf(rng, scale):
    stored, scale = rng.integers(1, 120, (4, 4, 36), np.uint8), np.float32(scale)
    tensors = {"e.weight": (stored, KINDS.NVFP4), "e.scale": (scale, None)}
    write_gguf_blocks("m.gguf", tensors | {"e.input_scale": (scale, None)})
    wanted = gguf.dequantize(stored, KINDS.NVFP4) * scale[:, None, None]
    tp.assert_equal(
        tp.load("m.gguf", dequantize=True), {"e.weight": wanted, "e.input_scale": scale}
    )


def test_an_inverted_scale_fails(cli):
    weight = torch.randn(64, 128) / 50
    save_file({"w": weight}, "e.safetensors")
    for scale, status in ((weight.abs().max() / 448, 0), (448 / weight.abs().max(), 1)):
        save_file({"w": (weight / scale).to(E4M3), "w_scale_inv": scale}, "a.safetensors")
        assert (
            cli("diff", "a.safetensors", "e.safetensors", "--dequantize", "--by-value")[0] == status
        )
