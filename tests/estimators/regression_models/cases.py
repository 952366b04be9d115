"""Samples on which the regression fits are compared with R, each beside its R call.

`python tests/estimators/regression_models/cases.py` runs those calls with Rscript and rewrites reference.json.
It needs lmerTest, pbkrtest, MASS, ordinal, geepack and jsonlite. The tests read only the JSON file.
"""

import json
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import special

from mcstudy.estimators.regression_models import RandomTerm, RegressionData, fit_gee, fit_regression

REFERENCE_PATH = Path(__file__).with_name("reference.json")
REPLICATE_COUNT = 5


@dataclass(frozen=True)
class Case:
    """Rows are subjects crossed with items. Subjects are nested in sites; x varies by row and replicate."""

    r_call: str
    sds: dict  # "subject" or "subject.x" -> the SD of that random effect
    terms: tuple = ()  # (grouping, column, ...)
    family: str = "gaussian"
    shape: tuple = (12, 6)
    drops_rows: bool = False  # in the layout, which all replicates share
    is_masked: bool = False  # different rows in each replicate
    intercept: float = 0.3
    theta: float = 2.0
    options: dict = field(default_factory=dict)


FIXED = "y ~ x + arm + time"
SLOPE = {"subject": 0.8, "subject.x": 0.5}
CROSSED = {"subject": 0.7, "item": 0.6}
INTERCEPT = (("subject", "one"),)
TWO_INTERCEPTS = (("subject", "one"), ("item", "one"))
LARGE = (24, 10)


def build_lmer_case(random_part, sds, terms, **options):
    return Case(f"lmer({FIXED} + {random_part}, d, control = precise_lmer)", sds, terms, **options)


def build_glmer_case(random_part, family, sds, terms, points=1, **options):
    call = f"glmer({FIXED} + {random_part}, d, {family}, nAGQ = {points}, control = precise_glmer)"
    return Case(call, sds, terms, family, LARGE, options={"quadrature_points": points}, **options)


def build_gee_case(family, correlation, **options):
    call = f'geeglm({FIXED}, {family}, d, id = subject, corstr = "{correlation}", control = precise_gee)'
    return Case(call, {"subject": 0.7}, (), family, LARGE, options={"correlation": correlation}, **options)


CASES = {
    "lm": Case(f"lm({FIXED} + offset(exposure), d)", {}, is_masked=True),
    "intercept": build_lmer_case("(1 | subject)", {"subject": 0.25}, INTERCEPT, drops_rows=True),
    "large_variance": build_lmer_case("(1 | subject)", {"subject": 40}, INTERCEPT, is_masked=True),
    "slope": build_lmer_case("(1 + x | subject)", SLOPE, (("subject", "one", "x"),), is_masked=True),
    "singular_slope": build_lmer_case("(1 + x | subject)", {"subject": 0.6}, (("subject", "one", "x"),)),
    "uncorrelated": build_lmer_case("(1 + x || subject)", SLOPE, (*INTERCEPT, ("subject", "x")), drops_rows=True),
    "two_slopes": build_lmer_case(
        "(1 + x + time | subject)", SLOPE | {"subject.time": 0.3}, (("subject", "one", "x", "time"),), shape=(16, 8)
    ),
    "crossed": build_lmer_case("(1 | subject) + (1 | item)", CROSSED, TWO_INTERCEPTS),
    "crossed_masked": build_lmer_case("(1 | subject) + (1 | item)", CROSSED, TWO_INTERCEPTS, is_masked=True),
    "crossed_slopes": build_lmer_case(
        "(1 + time | subject) + (1 + arm | item)",
        CROSSED | {"subject.time": 0.3, "item.arm": 0.7},
        (("subject", "one", "time"), ("item", "one", "arm")),
        shape=(14, 9),
    ),
    "nested": build_lmer_case(
        "(1 | site) + (1 | subject)", {"site": 0.8, "subject": 0.6}, (("site", "one"), *INTERCEPT), shape=(20, 4)
    ),
    "nested_and_crossed": build_lmer_case(
        "(1 + x | subject) + (1 | site) + (1 | item)",
        SLOPE | {"site": 0.8, "item": 0.5},
        (("subject", "one", "x"), ("site", "one"), ("item", "one")),
        shape=(20, 7),
        drops_rows=True,
    ),
    "logistic": Case(f"glm({FIXED}, binomial, d, control = precise_glm)", {}, family="binomial", is_masked=True),
    "binomial_trials": Case(
        "glm(cbind(y, trials - y) ~ x + arm + time, binomial, d, control = precise_glm)", {}, family="binomial"
    ),
    "poisson": Case(f"glm({FIXED} + offset(exposure), poisson, d, control = precise_glm)", {}, family="poisson"),
    "negative_binomial": Case(
        f"glm.nb({FIXED} + offset(exposure), d, control = precise_glm)",
        {},
        family="negative_binomial",
        shape=LARGE,
        is_masked=True,
    ),
    "large_counts": Case(
        f"glm.nb({FIXED}, d, control = precise_glm)", {}, family="negative_binomial", intercept=5.0, theta=8.0
    ),
    "ordinal": Case("clm(factor(y) ~ x + arm + time, data = d)", {}, family="ordinal", is_masked=True),
    "sparse_ordinal": Case(
        "clm(factor(y) ~ x + arm + time + offset(exposure), data = d)", {}, family="ordinal", shape=(6, 5)
    ),
    "logistic_laplace": build_glmer_case("(1 | subject)", "binomial", {"subject": 0.7}, INTERCEPT, is_masked=True),
    "logistic_quadrature": build_glmer_case("(1 | subject)", "binomial", {"subject": 1.5}, INTERCEPT, 9),
    "poisson_quadrature": build_glmer_case("(1 | subject)", "poisson", {"subject": 0.8}, INTERCEPT, 4, drops_rows=True),
    "poisson_slope": build_glmer_case("(1 + x | subject)", "poisson", SLOPE, (("subject", "one", "x"),)),
    "logistic_crossed": build_glmer_case(
        "(1 | subject) + (1 | item)", "binomial", CROSSED, TWO_INTERCEPTS, is_masked=True
    ),
    "gee_gaussian": build_gee_case("gaussian", "exchangeable", is_masked=True),
    "gee_binomial": build_gee_case("binomial", "exchangeable", drops_rows=True),
    "gee_poisson": build_gee_case("poisson", "independence", is_masked=True),
}


def draw_outcome(generator, case, eta, trials):
    match case.family:
        case "gaussian":
            return eta + generator.normal(size=eta.shape)
        case "binomial":
            return generator.binomial(trials, special.expit(eta))
        case "poisson":
            return generator.poisson(np.exp(eta))
        case "negative_binomial":
            return generator.poisson(np.exp(eta) * generator.gamma(case.theta, 1 / case.theta, eta.shape))
    return np.digitize(eta + generator.logistic(size=eta.shape), [-2.0, 0.0, 0.2, 1.5, 3.5])


def draw_variables(case, replicate_count=REPLICATE_COUNT):
    """Return each variable as (row, 1) or (row, replicate)."""
    generator = np.random.RandomState(1)  # the one generator whose stream NumPy never changes
    subject, item = np.indices(case.shape).reshape(2, -1, 1)
    if case.drops_rows:
        is_kept = generator.random(len(subject)) < 0.3 + 0.7 * subject[:, 0] / case.shape[0]
        subject, item = subject[is_kept], item[is_kept]
    shape = (len(subject), replicate_count)
    variables = {"subject": subject, "item": item, "site": subject // 4, "one": np.ones(subject.shape)}
    variables |= {"arm": subject % 2.0, "time": item / 2, "x": generator.normal(size=shape)}
    variables["observed"] = generator.random(shape) < (0.8 if case.is_masked else 1)
    variables["exposure"] = generator.normal(0, 0.3, shape) * ("offset" in case.r_call)
    variables["trials"] = 1 + item * ("trials" in case.r_call)
    eta = case.intercept + 0.4 * variables["x"] + 0.3 * variables["arm"] - 0.1 * variables["time"]
    for name, sd in case.sds.items():
        grouping, _, column = name.partition(".")
        levels = variables[grouping][:, 0]
        eta = eta + generator.normal(0, sd, (levels.max() + 1, replicate_count))[levels] * variables[column or "one"]
    return variables | {"y": draw_outcome(generator, case, eta + variables["exposure"], variables["trials"]) * 1.0}


def build_data(case, variables):
    names = ("x", "arm", "time") if case.family == "ordinal" else ("one", "x", "arm", "time")
    return RegressionData(
        np.where(variables["observed"], variables["y"], np.nan),
        [variables[name] for name in names],
        [RandomTerm(variables[term[0]][:, 0], [variables[name] for name in term[1:]]) for term in case.terms],
        offset=variables["exposure"] if "offset" in case.r_call else None,
        observed=variables["observed"],
        trials=variables["trials"] if "trials" in case.r_call else None,
    )


def fit_case(case, variables, **options):
    data = build_data(case, variables)
    if "correlation" in case.options:
        return fit_gee(data, variables["subject"][:, 0], case.family, **case.options | options)
    return fit_regression(data, case.family, **case.options | options)


# The joint tests are of arm and time, the last two coefficients.
R_FUNCTIONS = """
packages <- c("lmerTest", "pbkrtest", "MASS", "ordinal", "geepack")
for (name in packages) suppressMessages(library(name, character.only = TRUE))
tight <- list(rhoend = 1e-9, maxfun = 1e5)
precise_lmer <- lmerControl(optimizer = "bobyqa", optCtrl = tight)
precise_glmer <- glmerControl(optimizer = "bobyqa", optCtrl = tight, tolPwrss = 1e-13)
precise_glm <- glm.control(epsilon = 1e-13, maxit = 100)
precise_gee <- geese.control(epsilon = 1e-11, maxit = 100)
summarize_fit <- function(fit, null_call) {
  if (inherits(fit, "glmerMod") && is.null(fit@optinfo$derivs)) {  # glmer skips the Hessian of a singular fit
    fit@optinfo$derivs <- lme4:::deriv12(update(fit, devFunOnly = TRUE), c(getME(fit, "theta"), fixef(fit)))
  }
  table <- coef(summary(fit))
  table <- table[!grepl("|", rownames(table), fixed = TRUE), ]
  values <- list(estimate = table[, 1], se = table[, 2])
  if (inherits(fit, "geeglm")) return(c(values, list(correlation = c(fit$geese$alpha, 0)[1])))
  values$deviance <- -2 * c(logLik(fit))
  if (inherits(fit, "glmerMod") && fit@devcomp$dims["nAGQ"] > 1 && family(fit)$family == "poisson") {
    values$deviance <- values$deviance - 2 * sum(dpois(d$y, d$y, log = TRUE))  # glmer omits the saturated model's term
  }
  ml <- function(model) if (inherits(model, "lmerMod")) update(model, REML = FALSE) else model
  values$ml_deviance <- values$deviance + 2 * c(logLik(fit) - logLik(ml(fit)))
  values$null_deviance <- values$deviance + 2 * c(logLik(fit) - logLik(ml(eval(null_call))))
  values$theta <- if (inherits(fit, "negbin")) fit$theta
  values$thresholds <- if (inherits(fit, "clm")) fit$alpha
  if (inherits(fit, "merMod")) {
    groups <- vapply(reformulas::findbars(formula(fit)), function(term) deparse(term[[3]]), "")
    values$covariances <- unlist(lapply(VarCorr(fit)[make.unique(groups)], c))
    values$singular <- isSingular(fit)
  }
  if (inherits(fit, "lmerMod")) {
    joint <- diag(4)[3:4, ]
    values$df <- table[, "df"]
    values$joint <- unlist(contestMD(fit, joint)[c("F value", "DenDF")])
    adjusted <- vcovAdj(fit)
    values$kenward_roger_se <- sqrt(diag(as.matrix(adjusted)))
    values$kenward_roger_df <- vapply(1:4, function(j) Lb_ddf(diag(4)[j, ], vcov(fit), adjusted), 0)
    values$kenward_roger_joint <- unlist(KRmodcomp(fit, joint)$stats[c("Fstat", "ddf")])
  }
  values
}
"""


def run_r(variables, expression):
    """Evaluate `expression` in R on each replicate's data frame d."""
    columns = dict(zip(variables, np.broadcast_arrays(*variables.values()), strict=True))
    columns["replicate"] = np.indices(columns["y"].shape)[1]
    frame = pd.DataFrame({name: values.ravel() for name, values in columns.items()}).query("observed")
    with tempfile.TemporaryDirectory() as directory:
        frame.to_csv(Path(directory, "data.csv"))
        script = f"""{R_FUNCTIONS}
            samples <- read.csv("data.csv")
            results <- list()
            for (d in split(samples, samples$replicate)) results <- c(results, list(lapply({expression}, unname)))
            jsonlite::write_json(results, "results.json", digits = I(10), auto_unbox = TRUE)
        """
        Path(directory, "script.R").write_text(script)
        subprocess.run(["Rscript", "script.R"], cwd=directory, check=True)
        return json.loads(Path(directory, "results.json").read_text())


def compute_reference(case):
    null_call = case.r_call.replace(" + arm + time", "", 1)
    values = run_r(draw_variables(case), f"summarize_fit({case.r_call}, quote({null_call}))")
    return {"r_call": case.r_call, "replicates": values}


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(compute_reference(case))}" for name, case in CASES.items()]
    REFERENCE_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
