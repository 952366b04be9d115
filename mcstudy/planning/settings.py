"""The [plan] table: the parameter to solve for, its range, and the objective."""

from collections.abc import Mapping
from typing import Annotated, Any

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field

from mcstudy.errors import InputError
from mcstudy.model.parameters import OneOf, parse_level
from mcstudy.study.settings import Number, validate_table

RATES = ("rejection", "coverage", "miss_low", "miss_high", "width_assurance", "equivalence", "clear")
MEASURES = ("mean_estimate", "bias", "relative_bias", "empirical_se", "rmse", "model_se", "model_se_error", "width")
SIGNED_MEASURES = ("bias", "relative_bias", "model_se_error")  # `at_most` bounds their absolute value


def _normalize_goal(goal: str) -> str:
    """Return the canonical name of a built-in measure. Any other `goal` names an extra, whose case matters."""
    name = goal.strip().lower()
    if name == "power":
        return "rejection"
    return name if name in (*RATES, *MEASURES) else goal


class PlanSettings(pydantic.BaseModel):
    """The keys of the [plan] table. The manifest stores them under these names."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True)

    solve: str = "n"
    between: tuple[Number, Number] | None = None
    step: Annotated[Number, Field(gt=0)] | None = None
    goal: Annotated[str, AfterValidator(_normalize_goal)] = "rejection"
    at_least: Number | None = None
    at_most: Number | None = None
    width: Annotated[Number, Field(gt=0)] | None = None
    inference: Annotated[str, BeforeValidator(OneOf("non_clinical", "clinical", "odds_ratio"))] = "non_clinical"
    against: Annotated[str, BeforeValidator(OneOf("own", "stated"))] | None = None

    @property
    def target(self) -> float:
        """The bound that the goal's measure must meet."""
        return self.at_most if self.at_least is None else self.at_least  # type: ignore[return-value]

    @property
    def is_rate(self) -> bool:
        """Whether the goal's measure is a proportion of replicates."""
        return self.goal in RATES


def parse_plan_settings(keys: Mapping[str, Any]) -> PlanSettings:
    """Validate the [plan] table of the study with these `keys`, and the other keys that its goal requires."""
    if not isinstance(keys.get("plan"), Mapping):
        raise InputError('The study needs a [plan] table, such as solve = "n", goal = "rejection", at_least = 0.8.')
    table = {str(key).lower(): value for key, value in keys["plan"].items()}
    bound_keys = [key for key in ("at_least", "at_most") if table.get(key) is not None]
    if _normalize_goal(str(table.get("goal", "rejection"))) in RATES:
        table |= {key: parse_level(table[key], f"plan.{key}") for key in bound_keys}
    settings: PlanSettings = validate_table(PlanSettings, table, "plan")
    if len(bound_keys) != 1:
        raise InputError("[plan] needs either at_least or at_most.")
    if settings.between and settings.between[0] == settings.between[1]:
        raise InputError(f"plan.between needs two different values, got {settings.between[0]:g} twice.")
    for goal, required_key, value in (
        ("width_assurance", "plan.width", settings.width or keys.get("target_width")),
        ("clear", "smallest_effect", keys.get("smallest_effect")),
    ):
        if settings.goal == goal and not value:
            raise InputError(f'goal = "{goal}" needs {required_key}.')
    if settings.width and settings.goal != "width_assurance":
        raise InputError('plan.width goes with goal = "width_assurance". For the mean width, use at_most.')
    return settings
