"""Adds tensorprint's report to failures of np.testing, torch.testing and bare allclose asserts.

This loads in every pytest run of its environment, so it imports nothing heavy before a failure.
"""

from __future__ import annotations

from collections.abc import Generator
from typing import Any
from weakref import WeakKeyDictionary

import pytest

from tensorprint.pytest_plugin.calls import failed_call

_failures: WeakKeyDictionary[pytest.Item, int] = WeakKeyDictionary()  # pytest 6 has no stash.


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("tensorprint").addoption(
        "--tensorprint-dump",
        metavar="DIR",
        help="save both sides of each failed tensor comparison, for 'tensorprint diff'",
    )


# Outermost, so that xfail and unittest have had their say on the outcome.
@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[Any]
) -> Generator[None, Any, None]:
    report = (yield).get_result()
    if (
        not report.failed
        or call.excinfo is None
        or not isinstance(call.excinfo.value, AssertionError)
    ):
        return
    try:
        failed = failed_call(call.excinfo.tb)
        if failed is None:
            return
        from tensorprint.pytest_plugin.explain import explain

        folder = item.config.getoption("tensorprint_dump")
        # Subtests share their test's id, and each needs a dump of its own.
        nth = _failures[item] = _failures.get(item, 0) + 1
        test_id = item.nodeid if nth == 1 else f"{item.nodeid} (failure {nth})"
        text = explain(failed, test_id, folder and item.config.invocation_params.dir / folder)
    except Exception as error:  # Our trouble must not change the test's outcome.
        text = f"No report: {error!r}"
    if text and hasattr(report.longrepr, "addsection"):
        report.longrepr.addsection("tensorprint", text)
    elif text:
        report.sections.append(("tensorprint", text))
