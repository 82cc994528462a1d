"""Execution of a sweep's jobs as a SLURM array, through submitit."""

import re
import shutil
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import yaml

from erasing_app.errors import UserError, check_argument
from erasing_app.sweeps.local_executor import CommandJob

CLUSTER = "slurm"
DEFAULT_PARAMETERS = {"name": "erasing-app", "gpus_per_node": 1, "cpus_per_task": 8, "timeout_min": 24 * 60}
POLL_SECONDS = 10
_NUMBER_KEYS = {
    *("timeout_min", "mem_gb", "nodes", "cpus_per_task", "gpus_per_node", "tasks_per_node", "ntasks_per_node"),
    *("array_parallelism", "signal_delay_s"),
}
_BOOLEAN_KEYS = {"exclusive", "use_srun", "stderr_to_stdout"}
_LIST_KEYS = {"setup", "teardown", "srun_args"}


def create_slurm_executor(assignments: Sequence[str], log_directory: Path) -> Any:
    """Return a submitit executor that logs to `log_directory`. Each of `assignments` is KEY=VALUE."""
    check_argument(
        find_spec("submitit"), "--slurm needs the package submitit. In the checkout, run: pip install '.[slurm]'"
    )
    check_argument(CLUSTER != "slurm" or shutil.which("sbatch"), "--slurm needs sbatch. Run the sweep on a login node.")
    check_argument(
        all("=" in assignment for assignment in assignments),
        "--slurm takes KEY=VALUE, such as slurm_partition=gpu timeout_min=600.",
    )
    import submitit

    executor = submitit.AutoExecutor(log_directory, CLUSTER, slurm_max_num_timeout=100)
    try:
        parameters = {
            key: parse_setting(key, value)
            for key, _, value in (assignment.partition("=") for assignment in assignments)
        }
        executor.update_parameters(**DEFAULT_PARAMETERS | parameters)
    except (NameError, ValueError, AssertionError, yaml.YAMLError) as error:
        raise UserError(f"submitit rejected these --slurm settings: {error}") from None
    return executor


def parse_setting(key: str, text: str) -> object:
    """Convert `text` to the type that submitit needs for `key`. Values for sbatch stay strings."""
    name = key.removeprefix("slurm_")
    if text in ("", "null", "~"):
        return None
    if name in _NUMBER_KEYS:
        check_argument(re.fullmatch(r"\d+(\.\d+)?", text), f"{key} must be a number, got {text!r}.")
        return int(text) if text.isdecimal() else float(text)
    if name in _BOOLEAN_KEYS:
        return yaml.safe_load(text)
    # BaseLoader leaves every scalar a string.
    if name in _LIST_KEYS:
        return yaml.load(text, yaml.BaseLoader) if text.startswith("[") else [text]
    if name == "additional_parameters":
        options = yaml.load(text, yaml.BaseLoader)
        check_argument(isinstance(options, dict), f"{key} must be a mapping such as '{{qos: high}}', got {text!r}.")
        return {option: True if value in ("true", "True") else value for option, value in options.items()}
    return text[1:-1] if re.fullmatch(r"""(['"]).*\1""", text) else text


def run_on_slurm(jobs: Sequence[CommandJob], executor: Any) -> Iterator[tuple[CommandJob, bool]]:
    """Yield each job when it ends, with whether it succeeded. Closing the iterator cancels the remaining jobs."""
    import submitit

    try:
        pending_jobs = dict(zip(executor.submit_array([_RequeueableJob(job) for job in jobs]), jobs, strict=True))
    except submitit.core.utils.FailedJobError as error:
        raise UserError(f"SLURM rejected the jobs: {str(error).strip()[-300:]}") from None
    try:
        for slurm_job in submitit.helpers.as_completed(list(pending_jobs), poll_frequency=POLL_SECONDS):
            yield pending_jobs.pop(slurm_job), slurm_job.exception() is None and slurm_job.result()
    finally:
        for slurm_job in pending_jobs:
            slurm_job.cancel(check=False)


class _RequeueableJob:
    """A job that submitit requeues on timeout. It then resumes from its run's last checkpoint."""

    def __init__(self, job: CommandJob) -> None:
        self.job = job

    def __call__(self) -> bool:
        try:
            self.job()
        except SystemExit as exit_error:
            if exit_error.code not in (1, 2):
                raise
            return False
        return True

    def checkpoint(self) -> Any:
        import submitit

        return submitit.helpers.DelayedSubmission(self)
