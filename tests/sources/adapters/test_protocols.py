import array
import sys
from types import SimpleNamespace

import numpy as np
from support import assert_reads_like, cells

import tensorprint as tp

NUMBERS = (np.arange(3 * 20 * 30) % 7.0).reshape(3, 20, 30)


class OnlyDLPack:
    """It exports host memory only when it is asked to."""

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        if dl_device != (1, 0):
            raise BufferError("the data is on a GPU")
        return np.arange(3).__dlpack__()


def test_protocols():
    class OnlyDlpack:
        def __dlpack__(self, **options):
            return NUMBERS.__dlpack__(**options)

        def __dlpack_device__(self):
            return NUMBERS.__dlpack_device__()

    class Broken:
        def __array__(self, dtype=None, copy=None):
            raise RuntimeError("not today")

    assert_reads_like(OnlyDlpack(), NUMBERS)
    assert cells(array.array("i", [1, 2])) == cells(memoryview(b"\1\2")) == ["1", "2"]
    assert "not today" in tp.format_tensor(Broken())


def test_dlpack_is_asked_for_a_copy_on_the_host():
    tp.assert_equal(OnlyDLPack(), np.arange(3))


def test_nothing_is_copied_while_cupy_captures_a_graph(monkeypatch):
    copies, stream = [], SimpleNamespace(is_capturing=lambda: True)
    cupy = SimpleNamespace(cuda=SimpleNamespace(get_current_stream=lambda: stream))
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    array = SimpleNamespace(
        __cuda_array_interface__={},
        shape=(3,),
        dtype=np.dtype(int),
        get=lambda: copies.append(1) or np.arange(3),
    )
    assert "CUDA graph is being captured" in tp.format_tensor(array)
    assert not copies
    stream.is_capturing = lambda: False
    tp.assert_equal(array, np.arange(3))
