"""Options that control how a study is executed and have no effect on its results."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

lazy import joblib

from mcstudy.errors import InputError
from mcstudy.execution.cancellation import CancellationToken


def count_available_cores() -> int:
    """Return the number of cores that this process may use."""
    # joblib respects CPU affinity and container limits, but Slurm does not always set either.
    # SLURM_CPUS_PER_TASK is set only if the job specifies --cpus-per-task.
    slurm_cores = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE", "")
    return min(joblib.cpu_count(), int(slurm_cores)) if slurm_cores.isdigit() else joblib.cpu_count()


@dataclass(frozen=True, kw_only=True)
class ExecutionOptions:
    """Execution options.

    Attributes:
        max_workers: The maximum number of worker processes. None and -1 mean one for each available core.
        dask_address: The address of a Dask scheduler, or None to run on this machine.
        block_timeout_seconds: The time allowed for one block of replicates. None selects it automatically.
        recompute: Whether to compute everything again, whatever is stored.
        stale_causes: By track key, the reason that its stored work has been found unusable.
        cancellation: The token that stops the run early.
        notify: Called with each message for the user.
    """

    max_workers: int | None = None
    dask_address: str | None = None
    block_timeout_seconds: float | None = None
    recompute: bool = False
    stale_causes: Mapping[str, str] = frozendict()
    cancellation: CancellationToken = field(default_factory=CancellationToken)
    notify: Callable[[str], None] = lambda message: None

    def __post_init__(self) -> None:
        if self.max_workers is not None and (self.max_workers == 0 or self.max_workers < -1):
            raise InputError(f"jobs must be at least 1, got {self.max_workers}.")

    def count_local_workers(self) -> int:
        """Return the number of worker processes to use on this machine."""
        if self.max_workers is None or self.max_workers == -1:
            return count_available_cores()
        if self.max_workers == 1:
            return 1  # avoids importing joblib
        return min(count_available_cores(), self.max_workers)
