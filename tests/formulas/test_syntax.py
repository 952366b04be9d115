"""Formulas give the columns that formulaic's model matrix has, and nothing in them runs."""

import formulaic
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mcstudy.errors import InputError
from mcstudy.formulas.array_expressions import parse_array_expression
from mcstudy.formulas.contrasts import parse_contrast
from mcstudy.formulas.model import FormulaModel
from mcstudy.formulas.parameters import build_parameters
from mcstudy.formulas.settings import parse_settings
from mcstudy.formulas.syntax import parse_formula

FACTORS = {"a": {"levels": ["a0", "a1"]}, "b": {"levels": ["b0", "b1", "b2"]}}


def build_model(formula, **keys):
    return FormulaModel(parse_settings({"formula": formula, "variables": FACTORS} | keys))


@pytest.mark.parametrize(
    "terms",
    [
        "a * b * x",
        "0 + a + b",
        "x + x:b",
        "0 + a:b",
        "a / b",
        "(a + b + x)**2",
        "b * I(x**2) - 1",
        "a:x + b",
        "x:z + x:b",
    ],
)
def test_columns_span_the_same_space_as_formulaic(terms):
    rng = np.random.default_rng(1)
    table = pd.DataFrame(
        {"a": rng.integers(2, size=60), "b": rng.integers(3, size=60)}
        | dict(zip("xz", rng.normal(size=(2, 60)), strict=True))
    )
    model = build_model(f"y ~ {terms}")
    arrays = {name: table[name].to_numpy(float)[:, None] for name in table}
    actual = np.hstack(
        [column.evaluate(arrays, 60) for column in model.expand(model.formula, "gaussian").fixed.values()]
    )
    expected = formulaic.model_matrix(terms, table.astype({"a": "category", "b": "category"})).to_numpy(float)
    assert actual.shape == expected.shape
    assert np.linalg.matrix_rank(np.hstack([actual, expected])) == np.linalg.matrix_rank(actual) == actual.shape[1]


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("y ~ a * b", "b_intercept b_a b_b_b1 b_b_b2 b_a_b_b1 b_a_b_b2"),
        ("y ~ x:z + I(x^2)", "b_intercept b_x_2 b_x_z r_x_z"),
        ("y ~ 0 + a + (1 | g / h)", "b_a_a0 b_a_a1 sd_g sd_g_h"),
        ("y ~ 0 + (x + a | g)", "sd_g sd_g_x sd_g_a r_g_x r_g_a r_g_x_a"),
        ("y ~ 0 + (x + a || g) + (0 + x | g:h)", "sd_g sd_g_x sd_g_a sd_g_h_x"),
    ],
)
def test_parameter_names(formula, expected):
    names = list(build_parameters(build_model(formula, index=["g", "h"])))
    assert names == ["n_g", "n_h", *expected.split(), "sd", "distribution"]


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y x", "one ~"),
        ("y ~ x +", "Operator"),
        ("y ~ x + 1 | g", "parentheses"),
        ("y ~ x * (1 | g)", "added to the others"),
        ("y ~ x^2", r"I\(x\*\*2\)"),
        ("log(y) ~ x", "scales"),
        ("y ~ poly(x, 2)", "Unknown function in the term: 'poly'"),
        ("y ~ x + y", "also on the right"),
        ("y ~ x:offset(z)", "term of its own"),
        ("y ~ " + "*".join(f"x{index}" for index in range(40)), "100,000 terms"),
    ],
)
def test_invalid_formula_is_rejected(formula, message):
    with pytest.raises(InputError, match=message):
        parse_formula(formula)


@pytest.mark.parametrize(
    "term", ["I(open('{}', 'w'))", "{{open('{}', 'w')}}", "open('{}', 'w')", "C(x, open('{}', 'w'))"]
)
def test_formula_is_not_run_as_python(term, tmp_path):
    with pytest.raises(InputError):
        parse_formula("y ~ " + term.format((tmp_path / "created").as_posix()))
    assert not list(tmp_path.iterdir())


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from([*"xz01+-*/:|()^~ ,.`{}'%", "||", "C(", "I(", "offset(", "(1|g)", "**2"]), max_size=9))
def test_any_text_is_parsed_or_raises_input_error(tokens):
    try:
        formula = parse_formula("y ~ " + "".join(tokens))
    except InputError as error:
        assert str(error).startswith('formula = "y ~')
    else:
        assert all(name.isidentifier() for name in formula.predictor_names)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(x > 0) + (x > 1)", [0, 1, 2, 2]),
        ("0 < x <= 2", [0, 1, 1, 0]),
        ("not x or x == 3", [1, 0, 0, 1]),
        ("ifelse(x % 2, -x // 2, min(x, 1)^2)", [0, -1, 1, -2]),
        ("class + x", [5, 6, 7, 8]),
    ],
)
def test_expression_values(text, expected):
    assert parse_array_expression("v", text).evaluate({"x": np.arange(4), "class": 5}).tolist() == expected


def test_contrast_must_be_linear_in_the_coefficients():
    assert parse_contrast("c", "(b_x - b_z) / 2 + sqrt(4) * b_z") == {"b_x": 0.5, "b_z": 1.5}
    for text in ("b_x * b_z", "b_x - 1", "exp(b_x)", "1 / b_x", "0 * b_x", "2"):
        with pytest.raises(InputError, match="sum of coefficients"):
            parse_contrast("c", text)
