"""A compliant case of 4M elements in each TOSA mode, beside Arm's native verifier."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.timing import COMMAND, report, seconds
from benchmarks.tosa_cases import Folder

SETTINGS = {
    "EXACT": {},
    "ULP": {"ulp_info": {"ulp": 0.5}},
    "ABS_ERROR": {"abs_error_info": {"base_bound": 1}},
    "MAX_RELATIVE": {"max_relative_info": {"max": 8, "scale": 0.006, "ulp_bound": 20}},
    "REDUCE_PRODUCT": {"reduce_product_info": {"n": 8}},
    "PRECOMPUTED": {},
    "FROM_BLOCK": {},
    "DOT_PRODUCT": {"dot_product_info": {"s": 3, "ksb": 64}},
    "FP_SPECIAL": {},
    "RESCALE_INEXACT": {"rescale_inexact_info": {"unsigned_data": False}, "data_type": "INT32"},
}


def main() -> None:
    reference = np.random.default_rng(0).standard_normal((2048, 2048))
    for mode, settings in SETTINGS.items():
        imp, ref, bnd = reference.astype(np.float32), reference, np.abs(reference) + 1
        if mode == "EXACT":
            ref = imp.astype(np.float64)
        if mode == "RESCALE_INEXACT":
            imp = (reference * 1000).astype(np.int32)
            ref, bnd = imp - 1, imp + 1
        has_bounds = mode not in ("EXACT", "ULP", "MAX_RELATIVE", "REDUCE_PRODUCT")
        with tempfile.TemporaryDirectory() as path:
            entry = {"mode": mode, "data_type": "FP32", **settings}
            folder = Folder(Path(path), entry, imp, ref, bnd if has_bounds else None)
            assert folder.arm_accepts() and folder.ours().status == 0
            command = [
                *COMMAND,
                "check",
                folder.file("ref"),
                folder.file("imp"),
                "--test-path",
                path,
            ]
            command += ["--bnd-result-path", folder.file("bnd")] * has_bounds
            native = seconds(folder.arm_accepts)
            report(f"{mode}, check_result", seconds(folder.ours), tosa_verify=native)
            whole = seconds(
                lambda command=command: subprocess.run(command, capture_output=True, check=True)
            )
            report(f"{mode}, the command", whole, tosa_verify=native)
