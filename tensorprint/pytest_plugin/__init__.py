"""Adds tensorprint's report to failures of np.testing, torch.testing and bare allclose asserts.

This loads in every pytest run of its environment, so it imports nothing heavy before a failure.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Generator
from typing import Any
from weakref import WeakKeyDictionary

import pytest

from tensorprint.pytest_plugin.calls import find_failed_call

# pytest writes an "E" before each line of an error, and indents it as far as the failing statement.
_ERROR_MARGIN = 12
_LONG_REPORT_VERBOSITY = 2  # -vv, at which pytest stops shortening its own comparisons

# pytest 6 has no stash to keep this in.
_failure_counts: WeakKeyDictionary[pytest.Item, int] = WeakKeyDictionary()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("tensorprint").addoption(
        "--tensorprint-dump",
        metavar="DIR",
        help="save both sides of each failed tensor comparison, for 'tensorprint diff'",
    )


# Outermost, so that xfail and unittest have already decided whether the test failed.
@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[Any]
) -> Generator[None, Any, None]:
    if call.excinfo is not None:
        with contextlib.suppress(Exception):  # The message is good enough as it is.
            _fit_own_message(call.excinfo.value, item.config)
    report = (yield).get_result()
    if not report.failed or call.excinfo is None:
        return
    if not isinstance(call.excinfo.value, AssertionError):
        return
    try:
        text = _explain_failure(item, call.excinfo)
    except Exception as error:  # Our trouble must not change the test's outcome.
        text = f"No report: {error!r}"
    if text and hasattr(report.longrepr, "addsection"):
        report.longrepr.addsection("tensorprint", text)
    elif text:
        report.sections.append(("tensorprint", text))


def _explain_failure(item: pytest.Item, excinfo: pytest.ExceptionInfo[BaseException]) -> str:
    """Return the text to add to a failed assertion, or "" if it compared no tensors."""
    failed_call = find_failed_call(excinfo.tb)
    if failed_call is None:
        return ""
    from tensorprint.pytest_plugin.explain import explain

    folder = item.config.getoption("tensorprint_dump")
    dump_folder = item.config.invocation_params.dir / folder if folder else None
    # Subtests share their test's id, and each needs a dump of its own.
    count = _failure_counts[item] = _failure_counts.get(item, 0) + 1
    test_id = item.nodeid if count == 1 else f"{item.nodeid} (failure {count})"
    return explain(failed_call, test_id, dump_folder, _choose_print_options(item.config, margin=0))


def _fit_own_message(error: BaseException, config: pytest.Config) -> None:
    """Lay out the report in a `MismatchError` again, for pytest's terminal and verbosity.

    The error was raised while output was captured, when the terminal could not be seen. This
    runs after the test has ended, so what the test itself sees does not depend on the terminal.
    """
    results = sys.modules.get("tensorprint.api.results")
    if results is None or not isinstance(error, results.MismatchError):
        return
    if options := _choose_print_options(config, _ERROR_MARGIN):
        from tensorprint.reports.comparison.failure import WIDTH

        as_raised = error.comparison.format(line_width=WIDTH)
        error.args = (str(error).replace(as_raised, error.comparison.format(**options)),)


def _choose_print_options(config: pytest.Config, margin: int) -> dict[str, Any]:
    """Return the print options that suit this run, for a report indented by `margin` columns."""
    from tensorprint.reports.comparison.failure import WIDTH

    options: dict[str, Any] = {}
    if config.getoption("verbose", 0) >= _LONG_REPORT_VERBOSITY:
        options["long_report"] = True
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    if reporter is not None and reporter.isatty:
        width = config.get_terminal_writer().fullwidth - margin
        if width < WIDTH:
            options["line_width"] = width
    return options
