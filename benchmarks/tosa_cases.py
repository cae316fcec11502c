"""TOSA test folders made on the spot, and Arm's verifier as their oracle."""

import functools
import json
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np

from tensorprint.tosa.check import CheckResult, check_result

REAL_TYPES = {
    "FP32": np.float32, "FP16": np.float16, "BF16": ml_dtypes.bfloat16,
    "FP8E4M3": ml_dtypes.float8_e4m3fn, "FP8E5M2": ml_dtypes.float8_e5m2,
    "FP6E2M3": ml_dtypes.float6_e2m3fn, "FP6E3M2": ml_dtypes.float6_e3m2fn,
    "FP4E2M1": ml_dtypes.float4_e2m1fn, "FP8UE8M0": ml_dtypes.float8_e8m0fnu,
}  # fmt: skip


@functools.cache
def verifier() -> Path:
    oracle = Path(__file__).parents[1] / ".venv" / "oracle"
    found = list(oracle.glob("**/site-packages/bin/tosa_verify"))
    assert found, "Arm's verifier is missing; 'make test' installs it"
    return found[0]


def as_stored(values: np.ndarray, type_name: str) -> np.ndarray:
    """Values of a TOSA type, as its .npy file holds them."""
    if type_name == "MXINT8":
        return np.rint(values * 64).astype(np.int8).view(np.uint8)
    if type_name == "FP8E5M2":
        return values.view(np.uint8)
    if type_name[:3] in ("FP6", "FP4"):
        bits = np.unpackbits(values.view(np.uint8)[..., None], -1, int(type_name[2]), "little")
        return np.packbits(bits.reshape(*values.shape[:-1], -1), -1, "little")
    return values


class Folder:
    """One test. `scales` is (its entry, the result's scales, the reference's)."""

    def __init__(self, path: Path, entry: dict, imp, ref, bnd=None, scales=None) -> None:
        self.path, self.has_bounds, self.has_scales = path, bnd is not None, scales is not None
        tensors = {"out": {"shape": list(ref.shape), **entry}}
        files = {"imp": as_stored(imp, entry["data_type"]), "ref": ref, "bnd": bnd}
        if scales is not None:
            tensors["out"]["scale_tensor_name"] = "scale"
            tensors["scale"] = {"shape": list(scales[2].shape), **scales[0]}
            files |= {"imp_scale": scales[1], "ref_scale": scales[2]}
        for name, values in files.items():
            if values is not None:
                np.save(path / f"{name}.npy", values)
        desc = {
            "ofm_name": list(tensors),
            "meta": {"compliance": {"version": "1.2", "tensors": tensors}},
        }
        (path / "desc.json").write_text(json.dumps(desc))

    def file(self, name: str) -> str:
        names = [name, f"{name}_scale"] if self.has_scales and name != "bnd" else [name]
        return ",".join(str(self.path / f"{each}.npy") for each in names)

    def ours(self) -> CheckResult:
        bounds = self.file("bnd") if self.has_bounds else None
        return check_result(
            self.file("ref"),
            self.file("imp"),
            test_path=self.path,
            ofm_name="out",
            bnd_result_path=bounds,
        )

    def arm_accepts(self) -> bool:
        command = [verifier(), "--test_desc", self.path / "desc.json", "--ofm_name", "out"]
        for name in ("imp", "ref", "bnd")[: 2 + self.has_bounds]:
            command += [f"--{name}_result_file", self.file(name)]
        status = subprocess.run(command, capture_output=True, check=False).returncode
        assert status in (0, 2), f"the verifier ended with status {status}"
        return status == 0
