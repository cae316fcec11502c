import gguf
import numpy as np
import pytest
import torch
from file_support import write_gguf
from support import assert_reads_like

import tensorprint as tp

pytestmark = pytest.mark.framework

E4M3, KINDS = torch.float8_e4m3fn, gguf.GGMLQuantizationType


def write_gguf_blocks(path, tensors):
    writer = gguf.GGUFWriter(path, "llama")
    for name, (stored, kind) in tensors.items():
        writer.add_tensor(name, stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_gguf(tmp_path):
    kinds = [
        gguf.GGMLQuantizationType[name] for name in ("F32", "F16", "BF16", "Q8_0", "Q4_0", "MXFP4")
    ]
    write_gguf(tmp_path / "m.gguf", kinds)
    loaded = tp.load(tmp_path / "m.gguf")
    for tensor in gguf.GGUFReader(tmp_path / "m.gguf").tensors:
        assert_reads_like(loaded[tensor.name], gguf.dequantize(tensor.data, tensor.tensor_type))


@pytest.mark.parametrize(
    "kind", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4", "TQ1_0", "TQ2_0"]
)
def test_a_gguf_is_allowed_the_range_of_its_original(cli, rng, kind):
    weight = (rng.standard_t(4, (16, 256)) * np.geomspace(1e-7, 1, 16)[:, None]).astype("f4")
    np.savez("original.npz", w=weight)
    for factor, status in ((1, 0), (100, 1), (0, 1)):
        write_gguf_blocks(
            path := f"{factor}.gguf",
            {"w": (gguf.quantize(weight * factor, KINDS[kind]), KINDS[kind])},
        )
        assert cli("diff", path, "original.npz", "--by-value", "--quiet")[0] == status
