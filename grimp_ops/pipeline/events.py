"""Progress events of a run. They hold step names and counts, never a cell value."""

import logging
from dataclasses import dataclass
from time import monotonic
from typing import Protocol

PROGRESS_LOG_INTERVAL_SECONDS = 10  # heuristic: shows that a long step is alive, without flooding a task log


@dataclass(frozen=True)
class StepStarted:
    step: str


@dataclass(frozen=True)
class StepProgressed:
    """`completed_count` of `total_count` work items are done. Without a total, `completed_count` counts rows."""

    step: str
    completed_count: int
    total_count: int | None = None


@dataclass(frozen=True)
class StepFinished:
    step: str
    duration_seconds: float
    cached: bool = False


type RunEvent = StepStarted | StepProgressed | StepFinished


class RunListener(Protocol):
    def handle_event(self, event: RunEvent) -> None:
        """Called on the thread that runs the step."""


class LoggingListener:
    """Writes events to `logger` at level INFO, with at most one progress line per log interval."""

    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self._last_log_time = monotonic()

    def handle_event(self, event: RunEvent) -> None:
        match event:
            case StepStarted(step):
                self._logger.info("%s: started", step)
            case StepFinished(step, duration_seconds, cached):
                self._logger.info("%s: %s", step, "cached" if cached else f"finished in {duration_seconds:.1f} s")
            case StepProgressed(step, completed_count, total_count):
                if monotonic() - self._last_log_time < PROGRESS_LOG_INTERVAL_SECONDS:
                    return
                amount = f"{completed_count / total_count:.0%}" if total_count else f"{completed_count:,} rows"
                self._logger.info("%s: %s", step, amount)
        self._last_log_time = monotonic()
