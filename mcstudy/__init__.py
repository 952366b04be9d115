"""Monte Carlo studies of coverage, bias, size and power."""

# Lazy, so that `--help` and worker processes import only what they need.
from mcstudy.version import __version__
lazy from mcstudy.catalogue.help import designs, new
lazy from mcstudy.data.analyse import analyse
lazy from mcstudy.data.export_sample import sample
lazy from mcstudy.data.replay_replicate import replay_replicate
lazy from mcstudy.data.summarise import summarise
lazy from mcstudy.errors import InputError, RunError
lazy from mcstudy.estimators import magnitudes
lazy from mcstudy.estimators.bootstrap import bootstrap
lazy from mcstudy.estimators.p_value_inversion import from_p
lazy from mcstudy.kernels.compilation.jit import kernel
lazy from mcstudy.merging import merge, status
lazy from mcstudy.model import tails
lazy from mcstudy.model.design import Crossed, design
lazy from mcstudy.model.estimand import estimand
lazy from mcstudy.model.estimate import Estimate
lazy from mcstudy.model.method import method
lazy from mcstudy.planning.planner import plan
lazy from mcstudy.results import Results, load, report
lazy from mcstudy.running import run

__all__ = [
    "Crossed",
    "Estimate",
    "InputError",
    "Results",
    "RunError",
    "__version__",
    "analyse",
    "bootstrap",
    "design",
    "designs",
    "estimand",
    "from_p",
    "kernel",
    "kernels",
    "load",
    "magnitudes",
    "merge",
    "method",
    "new",
    "plan",
    "replay_replicate",
    "report",
    "run",
    "sample",
    "status",
    "summarise",
    "tails",
]


def __dir__() -> list[str]:
    return __all__
