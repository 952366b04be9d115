"""Designs and a method as a user would write them, shared by the evaluation and simulation tests."""

import mcstudy
from mcstudy import Estimate


@mcstudy.design(truth=lambda effect: {"difference": effect})
def exponential_groups(rng, n=20, effect=0.0):
    return {"y1": rng.exponential(size=n), "y2": rng.exponential(size=n) + effect}


@mcstudy.design(batch=True, truth=lambda mean: {"mean": mean})
def normal_batch(rng, n=8, mean=0.0):
    return {"y": rng.normal(mean, 1, size=n)}


def estimate_mean(y):
    return {"mean": Estimate(y.mean(), se=y.std(ddof=1) / len(y) ** 0.5, df=len(y) - 1)}
