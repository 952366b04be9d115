"""The properties of a scale agree with what its transformation does."""

import numpy as np
import pytest
from scipy import stats

from mcstudy.model.scales import SCALES, Scale

LATENT = np.array([[3.0, 40.0], [17.0, 5.0], [9.0, 22.0]])
every_scale = pytest.mark.parametrize("scale", [Scale(name, percent) for name in SCALES for percent in (False, True)])


@every_scale
def test_transformed_outcomes_match_numpy_and_scipy(scale):
    raw = np.exp(LATENT / 100) if scale.percent else LATENT
    expected = {"raw": raw, "log": 100 * np.log(raw), "root": np.sqrt(raw), "rank": stats.rankdata(raw, axis=0)}
    actual = np.concatenate(scale.transform_outcomes([LATENT[:1], LATENT[1:]]))
    np.testing.assert_allclose(actual, expected[scale.name], rtol=1e-12)
    assert scale.is_linear == np.allclose(actual, LATENT)


@every_scale
def test_only_a_pooled_scale_depends_on_other_outcomes(scale):
    (separate,) = scale.transform_outcomes([LATENT])
    joint, _ = scale.transform_outcomes([LATENT, LATENT / 2])
    assert scale.is_pooled == (not np.array_equal(separate, joint))
    assert scale.has_true_values != np.isnan(scale.from_design_units("location", 10.0, 10.0))


@pytest.mark.parametrize("name", SCALES)
def test_requires_positive_is_true_where_a_negative_value_has_no_transform(name):
    with np.errstate(invalid="ignore"):
        assert Scale(name).requires_positive == (not np.isfinite(Scale(name).transform(-LATENT)).all())


@every_scale
def test_latent_scale_is_linear_even_with_rounding(scale):
    assert scale._replace(rounding=5.0).latent.is_linear
