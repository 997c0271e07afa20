"""Work through a plan, alone or with other processes.

A plan is a function of the log. It returns its result, or raises `Waiting` with the runs that it
lacks. So it keeps no state, and resuming is calling it again.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from olu.tuning.storage.log import Log

Check = Callable[[], None]  # a run calls it now and then, and it raises if the run is not needed


@dataclass(frozen=True)
class Job:
    """A run that a plan needs. What `choose` returns is told to other processes, and to `run`."""

    key: str
    label: str
    run: Callable[[Any, Check], dict[str, Any]]
    choose: Callable[[], Any] = dict
    keeps_errors: bool = False  # if not, a later call tries a run that raised again


class Waiting(Exception):
    """The jobs that can start now, the most urgent first."""

    def __init__(self, jobs: Iterable[Job]) -> None:
        self.jobs = list(jobs)


class _Overtaken(BaseException):
    """Another process has finished this job. No handler of a run's errors may catch it."""


def results(log: Log, jobs: list[Job]) -> list[Any]:
    """The jobs' results. Raises `Waiting` for those that have none yet."""
    if missing := [job for job in jobs if log.result(job.key) is None]:
        raise Waiting(missing)
    return [log.result(job.key) for job in jobs]


def together[T](parts: Iterable[Callable[[], T]]) -> list[T]:
    """The results of parts of a plan. If some wait, it waits for the jobs of them all."""
    done, jobs = [], []
    for part in parts:
        try:
            done.append(part())
        except Waiting as waiting:
            jobs += waiting.jobs
    if jobs:
        raise Waiting(jobs)
    return done


def complete[T](log: Log, plan: Callable[[], T], tell: Callable[[str, str], None]) -> T:
    """Run jobs until the plan returns. `tell` gets a job's label as it starts, and any error."""
    while True:
        log.refresh()
        try:
            return plan()
        except Waiting as waiting:
            jobs = waiting.jobs
        # With nothing free, repeat another process's job rather than wait: it may have died.
        job = next((job for job in jobs if log.claimed(job.key) is None), jobs[0])
        try:
            _run(log, job, tell)
        except _Overtaken:
            pass
        except BaseException:
            log.release(job.key)
            raise


def _run(log: Log, job: Job, tell: Callable[[str, str], None]) -> None:
    def check() -> None:
        log.refresh()
        if log.result(job.key) is not None:
            raise _Overtaken

    if log.claimed(job.key) is None and not log.claim(job.key, job.choose()):
        return
    chosen = log.claimed(job.key)
    tell(job.label, "")
    result = job.run(chosen, check)
    if error := result.get("error"):
        tell(job.label, error)
    (log.remember if error and not job.keeps_errors else log.record)(job.key, result)
