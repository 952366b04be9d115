"""Canonical forms enter stream keys, so each is pinned."""

import pytest

from mcstudy.hashing import to_canonical
from mcstudy.model.distributions import Normal, parse_distribution
from mcstudy.model.priors import parse_prior


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (1, "1.0"),
        (True, "True"),
        (2**53 + 1, "9007199254740993"),
        ([1, (2.5, None)], "(1.0, (2.5, None))"),
        ({"b": 1, "a": "x"}, "(('a', 'x'), ('b', 1.0))"),
        (parse_distribution("T( df = 5.0 )"), "'t(5)'"),
        (parse_prior("beta(1.0,2)", "p"), "('p', 'beta(1, 2)')"),
        (Normal, "'Normal'"),  # a class whose instances define their canonical form
    ],
)
def test_canonical_form_is_stable(value, expected):
    assert repr(to_canonical(value)) == expected
