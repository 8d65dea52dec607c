"""Groups a job's runs into waves, and drives them."""

from collections.abc import Sequence

from jaxdqn.driver.callbacks import Callback
from jaxdqn.driver.driver import Driver
from jaxdqn.driver.faults import error_for
from jaxdqn.driver.job import Job
from jaxdqn.driver.progress import Display
from jaxdqn.driver.saver import Saver
from jaxdqn.driver.signals import Signals
from jaxdqn.request.request import Run
from jaxdqn.runtime import plan
from jaxdqn.runtime.program import Program


def _cohorts(job: Job) -> list[plan.Cohort]:
    """Groups runs by program and iteration. The cohorts of one program are adjacent in the list."""
    found: dict[Program, dict[int | None, list[Run]]] = {}
    for run, program in job.programs.items():
        iteration = job.checkpoints[run.number].iteration if run.number in job.checkpoints else None
        found.setdefault(program, {}).setdefault(iteration, []).append(run)
    return [
        plan.Cohort(program, runs, job.capacities[program]) for program, own in found.items() for runs in own.values()
    ]


def _steps_left(job: Job) -> int:
    total = 0
    for run, program in job.programs.items():
        done = job.checkpoints[run.number].iteration if run.number in job.checkpoints else program.loop.first_iteration
        total += (program.loop.iterations - done) * program.loop.steps_per_iteration
    return total


def train(job: Job, callbacks: Sequence[Callback], display: Display, signals: Signals) -> int:
    """Returns the signal that stopped training, or 0. A callback's or a run's error is raised after the saves."""
    driver = Driver(job, Saver(job.path, job.catalog, job.saving.keep, display.warn), callbacks, display, signals)
    with display.training(_steps_left(job)):
        driver.train(plan.make_rounds(_cohorts(job)))
    if job.directory and (driver.halt.signal or driver.halt.failed):
        cause = "a signal" if driver.halt.signal else "an exception"
        display.warn(f"Stopped by {cause}. Run the same command again to go on from the last checkpoint in {job.path}.")
    if driver.error:
        raise driver.error
    if driver.failures and not driver.halt.signal:
        raise error_for(driver.failures, job.path)
    return driver.halt.signal
