"""A cached kernel is loaded only under the settings that compiled it, and only if no other user could write it."""

import os

import numba
import numpy as np
import pytest

from mcstudy.kernels import tally
from mcstudy.kernels.compilation import cache
from mcstudy.kernels.compilation.jit import kernel


@pytest.fixture
def is_loaded(tmp_path, monkeypatch):
    """Cache one kernel in `tmp_path`, and return a function that says whether it can be loaded."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    dispatcher = kernel(tally.count_outside.py_func)
    dispatcher(np.zeros(1), 0.0, 1.0)
    return lambda: dispatcher._cache.load_overload(dispatcher.signatures[0], dispatcher.targetctx) is not None


def test_optimiser_settings_are_part_of_the_key(is_loaded, monkeypatch):
    assert is_loaded()
    for name in ("LOOP_VECTORIZE", "SLP_VECTORIZE", "OPT"):
        with monkeypatch.context() as patch:
            patch.setattr(numba.config, name, not getattr(numba.config, name))
            assert not is_loaded()


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_file_that_another_user_could_write_is_not_loaded(is_loaded, tmp_path):
    (path,) = tmp_path.rglob("count_outside-*")
    assert is_loaded()
    fields = list(path.stat())
    fields[4] += 1  # st_uid
    assert not cache._is_trusted(os.stat_result(fields))
    path.chmod(0o666)
    assert not is_loaded()
