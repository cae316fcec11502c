import numpy as np

import tensorprint as tp
from tensorprint.sources.readers import npz


def test_crossed_compressed_members_are_inflated_about_once(tmp_path, monkeypatch):
    monkeypatch.setattr("tensorprint.sources.map_reduce.TASK_SIZE", 2**12)
    monkeypatch.setattr(npz, "_PAGE", 2**12)
    values = np.add.outer(np.arange(512) % 7, np.arange(384) % 5).astype("f4")
    changed = np.asfortranarray(values)
    np.savez_compressed(tmp_path / "x.npz", c=values, f=changed)
    pages, inflate = [], npz._Deflated._inflate_up_to
    monkeypatch.setattr(
        npz._Deflated, "_inflate_up_to", lambda *args: pages.append(1) or inflate(*args)
    )
    archive = tp.load(tmp_path / "x.npz")
    tp.assert_close(archive["c"], archive["f"])
    assert len(pages) < 1.2 * 2 * values.nbytes / 2**12
    values[300, 7] += 1
    assert tp.compare(archive["f"], values, diagnose=False).worst.index == (300, 7)
