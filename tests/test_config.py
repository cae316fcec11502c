import asyncio
import pickle
import subprocess
import sys
import threading

import pytest

import tensorprint as tp


@pytest.mark.parametrize(
    ("options", "builtin", "words"),
    [
        ({"col_limt": 3}, TypeError, "did you mean 'col_limit'"),
        ({"row_limit": 0}, ValueError, "row_limit=0.*None"),
        ({"slice_limit": 2.5}, TypeError, "2.5"),
        ({"col_limit": True}, TypeError, "True"),
        ({"float_precision": -1}, ValueError, "-1"),
        ({"float_format": "sci"}, ValueError, "'scientific'"),
        ({"color": "yes"}, ValueError, "'always'"),
        ({"nan_str": None}, TypeError, "nan_str=None"),
    ],
)
def test_bad_options(options, builtin, words):
    for call in (tp.TensorPrintConfig, tp.set_print_options, lambda **o: tp.format_tensor(1, **o)):
        with pytest.raises(builtin, match=words) as raised:
            call(**options)
        assert isinstance(raised.value, tp.TensorPrintError)


def test_keywords_beat_config_which_replaces_the_ambient_options():
    config = tp.TensorPrintConfig(float_precision=1)
    with tp.print_options(float_precision=5, row_prefix=">"):
        assert tp.format_tensor(0.5).endswith("\n> 0.50000")
        assert tp.format_tensor(0.5, config).endswith("\n  0.5")
        assert tp.format_tensor("x", 0.5, config=config, float_precision=2).endswith("\n  0.50")
    assert tp.format_tensor(0.5).endswith(" 0.500")
    assert pickle.loads(pickle.dumps(config)) == config


def test_threads_see_the_process_default_but_not_a_with_block():
    seen = []
    tp.set_print_options(float_precision=1)
    try:
        with tp.print_options(float_precision=5):
            thread = threading.Thread(target=lambda: seen.append(tp.format_tensor(0.5)))
            thread.start()
            thread.join()
    finally:
        tp.set_print_options(tp.TensorPrintConfig())
    assert seen[0].endswith(" 0.5")


def test_tasks_keep_their_own_options():
    async def task(precision):
        with tp.print_options(float_precision=precision):
            await asyncio.sleep(0)
            return tp.format_tensor(0.5).split()[-1]

    async def both():
        return await asyncio.gather(task(1), task(2))

    assert asyncio.run(both()) == ["0.5", "0.50"]


def test_imports_stay_light():
    program = (
        "import sys, tensorprint as tp; assert 'numpy' not in sys.modules; tp.print_tensor([1.5]);"
        "print({'torch', 'jax', 'wcwidth', 'tqdm', 'numpy.ma', 'numpy.random'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).endswith("set()\n")
