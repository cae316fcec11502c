"""Builds the compiled core. Everything else about the package is in pyproject.toml."""

import sys
import sysconfig
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# The stable ABI has the buffer protocol from Python 3.11 on, and free-threaded Python lacks it.
USES_STABLE_ABI = sys.version_info >= (3, 11) and not sysconfig.get_config_var("Py_GIL_DISABLED")

GCC_FLAGS = [
    "-std=c11",
    "-O3",
    "-fno-fast-math",
    "-ffp-contract=off",  # A fused multiply-add would round differently from NumPy.
    "-fno-trapping-math",  # Lets a loop compute both sides of a condition. No value changes.
    "-fopenmp-simd",  # Honours "#pragma omp simd", and links no OpenMP library.
    "-fvisibility=hidden",
]
MSVC_FLAGS = ["/std:c11", "/O2", "/fp:precise"]


class BuildCore(build_ext):
    """Adds the flags that suit the compiler."""

    def build_extension(self, extension):
        is_msvc = self.compiler.compiler_type == "msvc"
        extension.extra_compile_args = MSVC_FLAGS if is_msvc else GCC_FLAGS
        super().build_extension(extension)


core = Extension(
    "tensorprint.reduce._core",
    sources=sorted(glob("tensorprint/reduce/core/*.c")),
    depends=sorted(glob("tensorprint/reduce/core/*.h")),
    libraries=[] if sys.platform == "win32" else ["m"],
    define_macros=[("Py_LIMITED_API", "0x030B0000")] if USES_STABLE_ABI else [],
    py_limited_api=USES_STABLE_ABI,
    optional=True,  # With no compiler the install still succeeds, and NumPy does the arithmetic.
)

setup(
    ext_modules=[core],
    cmdclass={"build_ext": BuildCore},
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if USES_STABLE_ABI else {},
)
