"""Estimands that several catalogue families use."""

import numpy as np

from mcstudy.model.estimand import Estimand

MEAN = Estimand("mean", "location", definition=lambda y: y.mean(), description="the mean of y")
SD = Estimand("sd", "spread", definition=lambda y: y.std(ddof=1), description="the SD of y")
CHANGE = Estimand(
    "change",
    "effect",
    definition=lambda pre, post: post.mean() - pre.mean(),
    description="the mean of post minus the mean of pre",
)

DIFFERENCE = Estimand(
    "difference",
    "effect",
    definition=lambda y1, y2: y2.mean() - y1.mean(),
    description="the mean of y2 minus the mean of y1",
)
STANDARDIZED = Estimand(
    "standardized",
    "unitless",
    null=0.0,
    definition=lambda y1, y2: (y2.mean() - y1.mean()) / np.sqrt((y1.var() + y2.var()) / 2),
    description="the mean of y2 minus the mean of y1, divided by the square root of their mean variance",
)
SD_RATIO = Estimand(
    "sd_ratio",
    "unitless",
    null=1.0,
    definition=lambda y1, y2: y2.std() / y1.std(),
    description="the SD of y2 divided by the SD of y1",
)

INDIRECT = Estimand("indirect", "effect")
P = Estimand("p", "unitless")
RISK_DIFFERENCE = Estimand("risk_difference", "unitless", null=0.0)
LOG_ODDS_RATIO = Estimand("log_odds_ratio", "unitless", null=0.0, display="exp")
LOG_RISK_RATIO = Estimand("log_risk_ratio", "unitless", null=0.0, display="exp")

R = Estimand(
    "r",
    "unitless",
    null=0.0,
    definition=lambda x, y: np.corrcoef(x, y)[0, 1],
    description="the Pearson correlation of x and y",
)
ERROR = Estimand("error", "spread")
ICC = Estimand("icc", "unitless", null=0.0)
TYPICAL_ERROR = Estimand("typical_error", "spread")
