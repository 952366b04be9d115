"""Revenue for each visitor in an A/B test: mostly 0, and lognormal when it is not."""

import numpy as np

import mcstudy

ORDER_LOG_SD = 1.0


def _compute_truth(conversion, lift):
    return {"difference": conversion * lift * np.exp(ORDER_LOG_SD**2 / 2)}


@mcstudy.design(batch=True, truth=_compute_truth)
def revenue(rng, n=1000, conversion=0.05, lift=0.0):
    def draw_arm(rate):
        return rng.binomial(1, rate, size=n) * rng.lognormal(0, ORDER_LOG_SD, size=n)

    return {"y1": draw_arm(conversion), "y2": draw_arm(conversion * (1 + lift))}


@mcstudy.method(batch=True)
def peeking(y1, y2, looks=5, boundary=1.96):
    """Look at equal intervals, and stop at the first z beyond the boundary."""
    look_sizes = np.linspace(0, len(y1), looks + 1).astype(int)[1:]
    estimates, ses = np.empty((2, looks, y1.shape[1]))
    for look, n in enumerate(look_sizes):
        (mean1, variance1), (mean2, variance2) = (mcstudy.kernels.mean_variance(y[:n]) for y in (y1, y2))
        estimates[look], ses[look] = mean2 - mean1, np.sqrt((variance1 + variance2) / n)
    stops = np.abs(estimates) > boundary * ses
    last = np.where(stops.any(axis=0), stops.argmax(axis=0), looks - 1)
    estimate, se = (np.take_along_axis(values, last[None], axis=0)[0] for values in (estimates, ses))
    return mcstudy.Estimate(estimate, se=se, rejected=stops.any(axis=0), stopped_at=look_sizes[last])
