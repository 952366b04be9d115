"""`analyse` against R, on lme4's data sets and on exported samples. These tests are skipped without R."""

import io
import itertools
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest

import mcstudy

PACKAGES = "c('lmerTest', 'pbkrtest', 'geepack', 'ordinal')"
R_SESSION = (
    f"for (p in {PACKAGES}) suppressMessages(library(p, character.only = TRUE)); f <- file('stdin', 'r'); "
    "while (length(s <- readLines(f, 1))) { try(eval(parse(text = s))); writeLines('END'); flush(stdout()) }"
)
PRINT_COEFFICIENTS = (
    "t <- coef(summary(m)); write.csv(data.frame(estimate = t[, 1], se = t[, 2], p = t[, ncol(t)]), row.names = FALSE)"
)
TIGHT = 'control = glmerControl("bobyqa", tolPwrss = 1e-12, optCtrl = list(rhoend = 1e-10))'


@pytest.fixture(scope="module")
def run_r():
    """Return a function that runs R code in one shared session, and returns the table that it prints."""
    if not shutil.which("Rscript") or subprocess.call(["Rscript", "-e", f"invisible(find.package({PACKAGES}))"]):
        pytest.skip("R with lmerTest, pbkrtest, geepack and ordinal is not installed")
    command = ["Rscript", "-e", R_SESSION]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def run_code(code):
            print(code, file=process.stdin, flush=True)
            return pd.read_csv(io.StringIO("".join(itertools.takewhile(lambda line: line != "END\n", process.stdout))))

        yield run_code


def assert_coefficients_match(analysis, expected, prefix="b_", tolerance=2e-4):
    actual = analysis[analysis.estimand.str.startswith(prefix)]
    np.testing.assert_allclose(actual.estimate, expected.estimate, rtol=tolerance, atol=tolerance * expected.se.min())
    np.testing.assert_allclose(actual.se, expected.se, rtol=10 * tolerance)
    np.testing.assert_allclose(actual.p_value, expected.p, atol=10 * tolerance)


@pytest.mark.parametrize(
    ("name", "formula", "family", "sd_names"),
    [
        (
            "sleepstudy",
            "Reaction ~ Days + (Days | Subject)",
            "gaussian",
            ["sd_Subject", "sd_Subject_Days", "r_Subject_Days", "sd"],
        ),
        (
            "sleepstudy",
            "Reaction ~ Days + I(Days^2) + (Days || Subject)",
            "gaussian",
            ["sd_Subject", "sd_Subject_Days", "sd"],
        ),
        ("Penicillin", "diameter ~ 1 + (1 | plate) + (1 | sample)", "gaussian", ["sd_plate", "sd_sample", "sd"]),
        ("Pastes", "strength ~ 1 + (1 | batch / cask)", "gaussian", ["sd_batch_cask", "sd_batch", "sd"]),
        ("cbpp", "cbind(incidence, size - incidence) ~ factor(period) + (1 | herd)", "binomial", ["sd_herd"]),
    ],
)
def test_lme4_data_sets(run_r, name, formula, family, sd_names):
    table = run_r(f"write.csv({name}, row.names = FALSE)")
    fit = f"lmer({formula}, {name})" if family == "gaussian" else f"glmer({formula}, {name}, binomial, {TIGHT})"
    analysis = mcstudy.analyse({"design": "formula", "model": {"formula": formula, "family": family}}, table)
    assert_coefficients_match(analysis, run_r(f"m <- {fit}; {PRINT_COEFFICIENTS}"))
    expected_sds = run_r("write.csv(as.data.frame(VarCorr(m)))").sdcor
    np.testing.assert_allclose(analysis.set_index("estimand").estimate[sd_names], expected_sds, rtol=1e-3, atol=1e-4)


UNBALANCED = {
    "index": ["site", "person"],
    "variables": {
        "dose": {"levels": ["d0", "d1", "d2"]},
        "arm": {"levels": ["control", "treated"], "per": "site"},
        "hours": {"values": [1, 2, 5], "probabilities": [0.5, 0.3, 0.2]},
        "x": {},
    },
}
SIZES = {"n_site": 14, "n_person": [6, 21, 13], "b_x": 0.4, "b_dose_d2": 0.3}
FIXED = "y ~ dose * arm + x"
MIXED = f"{FIXED} + (1 | site)"
COUNTS = f"{FIXED} + offset(log(hours))"


def analyse_sample(run_r, path, formula, family, parameters, method):
    model = UNBALANCED | {"formula": formula, "family": family}
    study = {"design": "formula", "model": model, "parameters": SIZES | parameters, "methods": [method]}
    mcstudy.sample(study, out=path)
    run_r(f"d <- read.csv('{path}', stringsAsFactors = TRUE); cat('rows\\n')")
    return mcstudy.analyse(study, path)


@pytest.mark.parametrize(
    ("formula", "family", "parameters", "options", "r_call"),
    [
        (MIXED, "gaussian", {"sd_site": 0.5}, {}, f"lmer({MIXED}, d)"),
        (f"{FIXED} + (x | site)", "gaussian", {"sd_site": 1, "sd_site_x": 0.7}, {}, f"lmer({FIXED} + (x | site), d)"),
        (
            MIXED,
            "binomial",
            {"sd_site": 1},
            {"quadrature_points": 9},
            f"glmer({MIXED}, d, binomial, nAGQ = 9, {TIGHT})",
        ),
        (
            f"{COUNTS} + (1 | site)",
            "poisson",
            {"sd_site": 0.5},
            {},
            f"glmer({COUNTS} + (1 | site), d, poisson, {TIGHT})",
        ),
        (COUNTS, "negative_binomial", {"theta": 2}, {}, f"MASS::glm.nb({COUNTS}, d)"),
        (
            FIXED,
            "ordinal",
            {"category_probabilities": [0.3, 0.4, 0.3]},
            {},
            "clm(factor(y) ~ dose * arm + x, data = d)",
        ),
    ],
)
def test_fit_matches_r_on_an_unbalanced_sample(run_r, tmp_path, formula, family, parameters, options, r_call):
    analysis = analyse_sample(run_r, tmp_path / "d.csv", formula, family, parameters, {"name": "fit"} | options)
    expected = run_r(f"m <- {r_call}; {PRINT_COEFFICIENTS}")
    assert_coefficients_match(analysis, expected[2:] if family == "ordinal" else expected)


@pytest.mark.parametrize(
    ("inference", "r_expression"),
    [
        ("satterthwaite", "contestMD(m, diag(7)[6:7, ])[['Pr(>F)']]"),
        ("kenward_roger", "KRmodcomp(m, diag(7)[6:7, ])$stats$p.value"),
        ("likelihood_ratio", "anova(m, update(m, . ~ . - dose:arm))[2, 'Pr(>Chisq)']"),
    ],
)
def test_omnibus_test_matches_r(run_r, tmp_path, inference, r_expression):
    method = {"name": "fit", "inference": inference}
    analysis = analyse_sample(run_r, tmp_path / "d.csv", MIXED, "gaussian", {"sd_site": 0.5}, method)
    expected = run_r(f"m <- lmer({MIXED}, d); write.csv(data.frame(p = {r_expression}))").p[0]
    assert analysis.set_index("estimand").p_value["joint_dose_arm"] == pytest.approx(expected, rel=1e-4)


def test_gee_matches_geeglm(run_r, tmp_path):
    analysis = analyse_sample(run_r, tmp_path / "d.csv", MIXED, "binomial", {"sd_site": 1}, "gee")
    r_call = f"geeglm({FIXED}, binomial, d, id = site, corstr = 'exchangeable', control = geese.control(1e-10))"
    assert_coefficients_match(analysis, run_r(f"m <- {r_call}; {PRINT_COEFFICIENTS}"), "marginal_b_")
