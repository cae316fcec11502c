"""In gdb, a C type is matched exactly or refused."""

import platform
import subprocess

import numpy as np
import pytest

pytestmark = pytest.mark.framework

PROGRAM = """
#include <array>
#include <complex>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <span>
#include <vector>
struct Flex { int n; float data[]; };
struct Rows { int n; float data[0][2]; };
namespace c10 { struct Half { uint16_t x; }; struct Float8_e4m3fn { uint8_t x; }; }
namespace fp16 { struct Index { uint16_t x; }; }
struct __nv_bfloat16 { uint16_t x; };
struct __hip_fp8_e4m3_fnuz { uint8_t x; };
struct float8_e4m3b11fnuz { uint8_t x; };
struct float8_e4m3 { uint8_t x; };
template <class T> struct Fixed { int16_t x; };
typedef int16_t second_half;
typedef uint16_t ggml_fp16_t;
typedef __nv_bfloat16 half;
void stop() {}
int main() {
  float raw[5] = {0, 1, 2, 3, 4};
  Flex *flex = (Flex *)raw;
  Rows *rows = (Rows *)raw;
  %s
  stop();
}
"""
REFUSED = "is no number type that tensorprint knows"
ELEMENTS = [
    ("double", "1.5", "1.500"),
    ("const volatile float", "1.5", "1.500"),
    ("long double", "1.5", "1.500"),
    ("_Float16", "1.5", "1.500"),
    ("std::complex<float>", "{1, 2}", "1.000+2.000j"),
    ("_Complex double", "1", "1.000+0.000j"),
    ("c10::Half", "{0x3c00}", "1.000"),
    ("c10::Float8_e4m3fn", "{0x38}", "1.000"),
    ("__hip_fp8_e4m3_fnuz", "{0x40}", "1.000"),
    ("const ggml_fp16_t", "0x3c00", "1.000"),
    ("half", "{0x3f80}", "1.000"),
    ("second_half", "7", "  7\n"),
    ("_Complex int", "1", REFUSED),
    ("std::complex<int>", "{1, 2}", REFUSED),
    ("__int128", "1", REFUSED),
    ("float8_e4m3b11fnuz", "{1}", REFUSED),
    ("float8_e4m3", "{1}", REFUSED),
    ("Fixed<__nv_bfloat16>", "{1}", REFUSED),
    ("fp16::Index", "{1}", REFUSED),
]
ON_X86 = [("__float128", "1", REFUSED), ("std::complex<__float128>", "{1, 2}", REFUSED)]


@pytest.fixture
def answers(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def run(declarations, commands):
        (tmp_path / "a.cpp").write_text(PROGRAM % declarations)
        subprocess.run(["g++", "-g", "-std=c++20", "a.cpp"], check=True)
        lines = ["break stop", "run", "up", *(x for line in commands for x in ("echo @@", line))]
        script = cli("gdb")[1].strip()
        words = ["gdb", "-nx", "-batch", "-x", script, *(f"--eval-command={x}" for x in lines)]
        done = subprocess.run(
            [*words, "a.out"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        return done.stdout.split("@@")[1:]

    return run


def test_element_types(answers):
    cases = ELEMENTS + ON_X86 if platform.machine() == "x86_64" else ELEMENTS
    declared = (f"{kind} x{n}[1] = {{{value}}};" for n, (kind, value, _) in enumerate(cases))
    found = answers("\n".join(declared), [f"tp x{n}" for n in range(len(cases))])
    pairs = zip(cases, found, strict=True)
    assert not {kind: text for (kind, _, wanted), text in pairs if wanted not in text}


def test_lengths(answers):
    wanted = {
        "tp flex->data 4": "1.000 2.000 3.000 4.000",
        "tp flex->data": "give the shape of flex->data",
        "tp rows->data 2,2": "1.000 2.000\n  3.000 4.000",
        "tp none": "shape = [0]",
        "tp sized": "shape = [2, 3]",
    }
    found = answers("std::array<char, 0> none; int n = 2; float sized[n][n + 1];", wanted)
    for text, answer in zip(wanted.values(), found, strict=True):
        assert text in answer


def assert_answers(answers, declarations, wanted):
    for (command, text), answer in zip(wanted.items(), answers(declarations, wanted), strict=True):
        assert text in answer and "Traceback" not in answer, command


def test_spans_and_smart_pointers(answers):
    declarations = """
      std::span<const float> part(raw + 1, 3);
      std::span<float, 2> fixed(raw + 3, 2);
      std::unique_ptr<float[]> owned(new float[2]{5, 6});
      std::unique_ptr<int, void (*)(void *)> freed((int *)calloc(2, 4), free);
      std::shared_ptr<double[]> shared(new double[2]{7, 8});
      auto boxed = std::make_shared<std::vector<short>>(3, 9);
      std::unique_ptr<float[]> empty;
    """
    wanted = {
        "tp part": "shape = [3]\n  1.000 2.000 3.000\n",
        "tp fixed": "shape = [2]\n  3.000 4.000\n",
        "tp part 4": "part has 12",
        "tp owned 2": "  5.000 6.000\n",
        "tp owned": "give the shape of owned",
        "tp freed 2": "  0 0\n",
        "tp shared 2": "  7.000 8.000\n",
        "tp boxed": "shape = [3]\n  9 9 9\n",
        "tp empty 2": "Cannot access memory at address 0x0",
    }
    assert_answers(answers, declarations, wanted)


def test_each_side_has_its_own_strides_or_is_a_file(answers):
    expected = np.float32([[1, 2], [3, 4]])
    np.save("ref.npy", expected)
    np.save("other.npy", expected + np.eye(2, dtype=np.float32))
    expected.tofile("ref.bin")
    declarations = (
        "float padded[6] = {1, 2, 9, 3, 4, 9}, by_column[4] = {1, 3, 2, 4}, *p = raw + 1;"
    )
    wanted = {
        "tp-diff padded by_column 2,2 --strides 3,1 --expected-strides 1,2": "Tensors match",
        "tp-diff p by_column 2,2 --expected-strides 1,2": "Tensors match",
        "tp-diff p by_column 2,2": "2 of 4 elements",
        "tp-diff p ref.npy": "Tensors match",
        "tp-diff other.npy p": "2 of 4 elements",
        "tp-diff padded ./ref.npy 2,2 --strides 3,1": "Tensors match",
        "tp-diff p ref.bin 2,2": "Tensors match",
        "tp-diff p gone.npy": "there is no file gone.npy",
    }
    assert_answers(answers, declarations, wanted)
