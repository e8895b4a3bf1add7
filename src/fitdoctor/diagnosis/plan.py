"""The amount of work in a diagnosis, as a function of the row count and the effort and never of elapsed time."""

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass

type ProgressCallback = Callable[[str], None]  # receives a short description of each stage

FOLD_COUNT = 5
MIN_VERDICT_ROWS = 20
EFFORT_SCALES = {"quick": 0.4, "normal": 1.0, "thorough": 3.0}


class ProgressTracker:
    """A `ProgressCallback` that prefixes each stage with the estimated percentage of the work that is done."""

    def __init__(self, callback: ProgressCallback) -> None:
        self._callback, self._percent = callback, 0.0
        self._thread = threading.current_thread()

    def __call__(self, stage: str, percent: float = 0) -> None:
        """Report `stage`. The percentage never decreases, so a stage that omits it keeps the last one.

        A stage that starts on a worker thread is not reported, since the callback may not be thread-safe.
        """
        self._percent = max(self._percent, percent)
        if threading.current_thread() is self._thread:
            self._callback(f"[{self._percent:.0f}%] {stage}")


@dataclass(frozen=True)
class ComputePlan:
    """Limits on the work for a table of `row_count` labeled rows."""

    row_count: int
    effort: str
    seed: int
    is_streamed: bool = False
    validation_row_count: int = 0  # the user's own, beyond `row_count`
    device: str = "cpu"  # of the kernel estimators; it changes no limit

    @property
    def effort_scale(self) -> float:
        """The factor by which `effort` multiplies every limit."""
        return EFFORT_SCALES[self.effort]

    @property
    def is_quick(self) -> bool:
        """Whether grids are coarser, and work that rarely changes the result is skipped."""
        return self.effort == "quick"

    @property
    def is_tiny(self) -> bool:
        """Whether the table is too small for a verdict."""
        return self.row_count + self.validation_row_count < MIN_VERDICT_ROWS

    @property
    def is_small(self) -> bool:
        """Whether the table is too small for a held-out test set."""
        return self.row_count < 1500

    @property
    def is_huge(self) -> bool:
        """Whether fits on all rows are expensive enough to be rationed."""
        return self.is_streamed or self.row_count > 60_000 * self.effort_scale

    @property
    def local_search_steps(self) -> int:
        """The maximum number of hyperparameter steps that the best model takes on all rows."""
        return {"quick": 0, "normal": 1 if self.is_huge else 2, "thorough": 4}[self.effort]

    def get_fold_count(self, row_count: int) -> int:
        """Return how many folds to evaluate. Large folds give a precise error, so fewer of them are needed."""
        return min(FOLD_COUNT, math.ceil(int(3000 * self.effort_scale) * FOLD_COUNT / row_count))

    def get_rung_sizes(self, train_row_count: int) -> list[int]:
        """Return the sample sizes of successive halving that precede the rung with all training rows."""
        first_size = int(2500 * self.effort_scale)
        return [
            size
            for size in (first_size, 8 * first_size)
            if 1.5 * size < train_row_count or (self.is_streamed and size == first_size)
        ]
