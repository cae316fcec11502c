"""Small model files that the tests of several readers write."""

import gguf
import numpy as np
import pytest

import tensorprint as tp

NUMBERS = (2.0 ** (np.arange(13 * 64) % 3)).reshape(13, 64).astype(np.float32)


def assert_refused(words, path, name=None):
    with pytest.raises(tp.TensorPrintError, match=words):
        tp.format_tensor(tp.load(path) if name is None else tp.load(path)[name])


def write_gguf(path, kinds):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_token_list(["a", "bc"])
    writer.add_array("scores", [1.0, 2.0])
    for kind in kinds:
        writer.add_tensor(kind.name, gguf.quantize(NUMBERS, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
