"""Splitting by group, and cross-products by group, against NumPy."""

import numpy as np
import pytest

from mcstudy.kernels.statistics.groups import compute_group_products, split


def test_within_and_between_products_sum_to_total():
    rng = np.random.default_rng(1)
    y = rng.normal(size=(17, 3, 1))
    group = rng.permutation(np.repeat([4, 9, 2], [1, 9, 7]))[:, None]
    products = compute_group_products([y], group)
    assert list(products.sizes) == [7, 1, 9]
    np.testing.assert_allclose((products.within + products.between)[..., 0], 16 * np.cov(y[..., 0].T))


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ([[1], [1], [1]], "only one group"),
        ([[1], [np.nan], [2]], "missing"),
        ([[1, 1], [1, 2], [2, 2]], "differ among replicates"),
        ([[1], [2]], "2 group codes for 3"),
    ],
)
def test_split_rejects_invalid_group_codes(group, message):
    with pytest.raises(ValueError, match=message):
        split(np.zeros((3, 2)), np.array(group))
