import numpy as np
import pytest
from support import write_two_folders

import tensorprint as tp


def test_a_hidden_tensor_file_is_compared(cli):
    write_two_folders()
    for side in "12":
        np.save(f"{side}/.y.npy", [int(side)])
    assert cli("diff", "1", "2")[0] == 1


def test_codes_and_scales_in_files_of_their_own_are_joined_or_refused(tmp_path):
    np.save(tmp_path / "w.npy", np.ones((4, 8), np.int8))
    np.save(tmp_path / "w_scale.npy", np.float32(0.5))
    tp.assert_equal(tp.load(tmp_path, dequantize=True), {"w": np.full((4, 8), 0.5, np.float32)})
    (tmp_path / "w_scale.npy").rename(tmp_path / "w.absmax.npy")
    with pytest.raises(tp.TensorPrintError, match="tp.dequantize"):
        tp.load(tmp_path, dequantize=True)["w"]


def test_a_damaged_file_stops_only_a_diff_that_could_need_it(cli, tmp_path):
    (tmp_path / "run").mkdir()
    np.savez("run/a.npz", x=np.ones(2), y=np.ones(2))
    (tmp_path / "run/b.npz").write_bytes(b"PK")
    statuses = [cli("diff", "run", "run", "--only", glob)[0] for glob in ("*", "*x", "a/*")]
    assert statuses == [2, 2, 0]
