"""Checking results as the TOSA conformance tests do, without the native verifier."""

from tensorprint.tosa.check import Status, check_result
from tensorprint.tosa.rule import Compliance

__all__ = ["Compliance", "Status", "check_result"]
