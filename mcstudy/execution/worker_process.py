"""The code that runs in a worker process: deserialize a study once, then run its tasks under a watchdog timer."""

import contextlib
import faulthandler
import functools
import importlib
import os
import pickle
import platform
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import cloudpickle
import psutil

from mcstudy.errors import RunError
from mcstudy.kernels.compilation.events import report_compilations
from mcstudy.kernels.compilation.jit import compilation_listener
from mcstudy.simulation.worker import TaskFailure, Worker, run_step
from mcstudy.study.specification import SimulationSpec
from mcstudy.study.user_code.file_tracking import is_user_file, watch_files
from mcstudy.study.user_code.fingerprints import get_versions, is_installed
from mcstudy.study.user_code.numba_cache import disable_numba_cache
from mcstudy.study.user_code.snapshot import Snapshot

type Step[Argument, Result] = Callable[[Worker, Argument], Result]

_WATCHDOG_RESET_SECONDS = 0.5  # the minimum interval between resets of the timer
_PARENT_POLL_SECONDS = 0.25
_STDERR_DESCRIPTOR = 2

_workers_by_payload_id: dict[bytes, Worker] = {}  # holds only the latest
_import_files_by_snapshot_id: dict[bytes, dict[str, str]] = {}  # likewise
_task_lock = threading.Lock()  # warning filters, imports and the watchdog timer are process-wide


class WorkerPayload(NamedTuple):
    """Everything that a worker needs to run a study without access to the parent's file system."""

    payload_id: bytes
    versions: dict[str, str]
    snapshot: Snapshot
    pickled_spec: bytes  # can be unpickled only after the snapshot is installed


def build_payload(spec: SimulationSpec, snapshot: Snapshot) -> WorkerPayload:
    """Serialize `spec` together with the `snapshot` of the user's files."""
    # A worker cannot import a module that is not installed, such as a test file, so it is pickled by value.
    modules = {
        sys.modules.get(declaration.module) for declaration in spec.declarations if not declaration.is_importable
    }
    with snapshot.activate(), contextlib.ExitStack() as stack:
        for module in modules:
            path = getattr(module, "__file__", None)
            if path and not is_installed(path):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        pickled_spec = cloudpickle.dumps(spec)
    return WorkerPayload(
        payload_id=os.urandom(8), versions=get_versions(), snapshot=snapshot, pickled_spec=pickled_spec
    )


@functools.cache
def _get_initial_module_names() -> frozenset[str]:
    """Return the modules that this process had imported before its first study."""
    return frozenset(sys.modules)


def _install_snapshot(snapshot: Snapshot) -> dict[str, str]:
    """Install `snapshot` unless that has been done, and return the files that importing from it has opened."""
    if snapshot.identifier not in _import_files_by_snapshot_id:
        # A Dask worker outlives a study, and the modules that it imported for one may have been edited since.
        for name in sys.modules.keys() - _get_initial_module_names():
            path = getattr(sys.modules[name], "__dict__", {}).get("__file__") or ""
            if path.endswith(".py") and is_user_file(path):
                del sys.modules[name]
        importlib.invalidate_caches()
        snapshot.install()
        _import_files_by_snapshot_id.clear()
    return _import_files_by_snapshot_id.setdefault(snapshot.identifier, {})


def _load_worker(payload: WorkerPayload) -> Worker:
    if payload.payload_id not in _workers_by_payload_id:
        if payload.versions != get_versions():
            raise RunError(
                f"A worker has the versions {get_versions()}, but the main process has {payload.versions}. "
                "They must match."
            )
        import_files = _install_snapshot(payload.snapshot)
        with watch_files() as opened_files, disable_numba_cache():
            worker = Worker(pickle.loads(payload.pickled_spec))
        import_files |= opened_files
        worker.import_files = import_files
        _workers_by_payload_id.clear()
        _workers_by_payload_id[payload.payload_id] = worker
    return _workers_by_payload_id[payload.payload_id]


def run_task[Argument, Result](
    payload: WorkerPayload, step: Step[Argument, Result], argument: Argument, timeout_seconds: float | None
) -> Result | TaskFailure:
    """Call `step(worker, argument)`. If a block exceeds `timeout_seconds`, print a traceback and end this process."""
    last_reset_time = 0.0

    def reset_watchdog() -> None:
        nonlocal last_reset_time
        if timeout_seconds and time.monotonic() > last_reset_time + _WATCHDOG_RESET_SECONDS:
            # This timer runs in a C thread, so it fires even while compiled code holds the GIL.
            delay = timeout_seconds + _WATCHDOG_RESET_SECONDS
            faulthandler.dump_traceback_later(delay, exit=True, file=_STDERR_DESCRIPTOR)
            last_reset_time = time.monotonic()

    with _task_lock:
        try:
            worker = _load_worker(payload)
        except (OSError, ImportError) as error:
            raise RunError(
                f"A worker on {platform.node()} could not load the study's code: {type(error).__name__}: {error}. "
                "Python files are sent to the workers, but data files and libraries must be on every machine."
            ) from None
        worker.heartbeat = reset_watchdog
        try:
            with report_compilations(reset_watchdog):  # compiling a user's code can outlast the timeout of a block
                return run_step(step, worker, argument)
        finally:
            faulthandler.cancel_dump_traceback_later()


def initialize_process(parent_pid: int, report_compilation: bool) -> None:
    """Make this process exit with its parent, and leave SIGINT and SIGTERM to the parent, which stores the results."""
    compilation_listener.enabled = report_compilation
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)

    def exit_with_parent() -> None:
        # Not `os.getppid`, which on Windows does not change when the parent ends.
        with contextlib.suppress(psutil.NoSuchProcess):
            parent = psutil.Process(parent_pid)
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(_PARENT_POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
