"""The record of candidates that could not be fitted."""

from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager

from fitdoctor.diagnosis.families import ModelFamily
from fitdoctor.diagnosis.results import Finding
from fitdoctor.errors import InputError, NoOptimumError

_MAX_CAUSE_LENGTH = 200


class FailureLog:
    """The first failure of each family, at any stage of a diagnosis."""

    def __init__(self) -> None:
        self._errors: dict[str, Exception] = {}

    @contextmanager
    def suppress(self, family: ModelFamily) -> Iterator[None]:
        """Record and suppress an error, unless it is fatal."""
        try:
            yield
        except Exception as error:
            if not family.is_user_supplied and is_fatal_error(error):
                raise
            self.record(family, error)

    def record(self, family: ModelFamily, error: Exception) -> None:
        # A grid is expected to include settings that have no solution, such as no penalty for separable classes.
        if not isinstance(error, NoOptimumError):
            self._errors.setdefault(family.label, error)

    def report_findings(self) -> list[Finding]:
        return [
            Finding("failed_model", (), f"A fit of {label} failed and was skipped ({_describe_error(error)}).")
            for label, error in sorted(self._errors.items())
        ]


def is_fatal_error(error: Exception) -> bool:
    """Return whether the input or the Dask cluster is at fault, so that another candidate would fail too."""
    return isinstance(error, InputError | CancelledError) or type(error).__module__.startswith("distributed")


def _describe_error(error: Exception) -> str:
    cause = str(error).strip().partition("\n")[0][:_MAX_CAUSE_LENGTH].rstrip(".")
    return ": ".join(filter(None, [type(error).__name__, cause]))
