"""What the evaluator passes to a method that wraps another, besides its arrays."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from mcstudy.evaluation.batch_estimate import PerReplicate
from mcstudy.kernels.compilation.jit import IntArray
from mcstudy.model.configured_method import ConfiguredMethod

if TYPE_CHECKING:
    from mcstudy.evaluation.evaluator import EvaluationContext
    from mcstudy.evaluation.method_call import CallOutput

CALL_SITE_ARGUMENT = "call site"  # not an identifier, so that it cannot be the name of an array


class CallSite(NamedTuple):
    """One call of a wrapper.

    Attributes:
        wrapper: The wrapper, with the estimands that the preflight resolved.
        context: The context of the whole sample. Its `null_values` are empty while estimands are being discovered.
        levels: The levels of the intervals that the wrapper must return.
        null_value: The null value to use while estimands are being discovered.
        is_requested: Selects the estimands to keep.
        indices: The indices in that sample of the replicates of this call.
        output: Receives the inner method's warnings.
    """

    wrapper: ConfiguredMethod
    context: EvaluationContext
    levels: tuple[float, ...]
    null_value: PerReplicate
    is_requested: Callable[[str], bool]
    indices: IntArray
    output: CallOutput


type CallSiteFactory = Callable[[IntArray, CallOutput], CallSite]
