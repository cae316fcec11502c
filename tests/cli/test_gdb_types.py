"""In gdb, a C type is matched exactly or refused."""

import platform
import subprocess

import pytest

pytestmark = pytest.mark.framework

PROGRAM = """
#include <array>
#include <complex>
#include <cstdint>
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
        subprocess.run(["g++", "-g", "a.cpp"], check=True)
        lines = ["break stop", "run", "up", *(x for line in commands for x in ("echo @@", line))]
        script = cli("gdb")[1].strip()
        words = ["gdb", "-nx", "-batch", "-x", script, *(f"--eval-command={x}" for x in lines)]
        done = subprocess.run(
            [*words, "a.out"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        return done.stdout.split("@@")[1:]

    return run


def test_element_types(answers):
    cases = ELEMENTS + ON_X86 * (platform.machine() == "x86_64")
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
