"""Checking results as the TOSA conformance tests do, without the native verifier."""

from tensorprint.tosa.check import CheckResult, Status, check_result
from tensorprint.tosa.rule import Compliance

__all__ = ["CheckResult", "Compliance", "Status", "check_result"]
