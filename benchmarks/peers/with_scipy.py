"""The best call that SciPy or statsmodels has for each method, by the method's name or as "design.method".

A VECTORISED call gets (observation, replicate) arrays, and a LOOPED one a single replicate. Both ask by name for the
design's arrays and parameters.
"""

import itertools

import numpy as np
import posteriors
import statsmodels.api as sm
from scipy import stats
from statsmodels.multivariate.manova import MANOVA
from statsmodels.stats import contingency_tables as tables
from statsmodels.stats import proportion


def split_groups(y, group):
    labels = group if group.ndim == 1 else group[:, 0]
    return [y[labels == label] for label in np.unique(labels)]


def get_p_and_interval(test):
    return test.pvalue, test.confidence_interval(0.9)


def run_bootstrap(statistic, *samples, **options):
    return stats.bootstrap(samples, statistic, n_resamples=999, method="percentile", confidence_level=0.9, **options)


def estimate_indirect_effect(x, m, y, axis):
    x, m, y = (values - values.mean(axis, keepdims=True) for values in (x, m, y))
    xx, xm, mm, xy, my = ((a * b).sum(axis) for a, b in ((x, x), (x, m), (m, m), (x, y), (m, y)))
    return xm / xx * (my * xx - xy * xm) / (mm * xx - xm * xm)


def compute_beta_interval(events, n):
    return stats.beta.interval(0.9, events + 0.5, n - events + 0.5)


def build_two_by_two(events1, events2, n):
    return np.array([[events1, n - events1], [events2, n - events2]])


def run_chi_square(counts, **options):
    expected = counts.sum(0) * counts.sum(1)[:, None] / counts.sum((0, 1))
    flat = (values.reshape(-1, counts.shape[-1]) for values in (counts, expected))
    return stats.power_divergence(*flat, ddof=sum(counts.shape[:2]) - 2, **options)


def fit_ols(y, *columns, **options):
    fit = sm.OLS(y, np.column_stack([np.ones(len(y)), *columns])).fit(**options)
    return fit.pvalues, fit.conf_int(0.1)


def fit_two_group_ols(y1, y2, *pairs):
    return fit_ols(np.r_[y1, y2], np.arange(len(y1) + len(y2)) >= len(y1), *(np.r_[pair] for pair in pairs))


def encode_dummies(group):
    return (group[:, None] == np.unique(group)[1:]).astype(float)


def fit_glm(model, y1, y2):
    second = np.arange(len(y1) + len(y2)) >= len(y1)
    return model(np.r_[y1, y2], np.column_stack([np.ones(len(second)), second])).fit(disp=0).conf_int(0.1)


def fit_mixed(y1, cluster1, y2, cluster2):
    second = np.arange(len(y1) + len(y2)) >= len(y1)
    clusters = np.r_[cluster1, cluster2 + cluster1.max() + 1]
    return sm.MixedLM(np.r_[y1, y2], np.column_stack([np.ones(len(second)), second]), clusters).fit().pvalues


def run_manova(y, group):
    x = np.column_stack([np.ones(len(y)), encode_dummies(group)])
    return MANOVA(y, x).mv_test([("group", np.eye(x.shape[1])[1:])])


def compute_changes(pre1, post1, pre2, post2):
    return (post2 - pre2).reshape(len(pre2), -1), (post1 - pre1).reshape(len(pre1), -1)


def compare_all_pairs(y, group):
    return [get_p_and_interval(stats.ttest_ind(b, a)) for a, b in itertools.combinations(split_groups(y, group), 2)]


def compute_cluster_means(y, cluster):
    return y.reshape(len(np.unique(cluster[:, 0])), -1, y.shape[-1]).mean(1)


def compare_changes(pre1, post1, pre2, post2):
    return get_p_and_interval(stats.ttest_ind(*compute_changes(pre1, post1, pre2, post2), equal_var=False))


VECTORISED = {
    "t": lambda y: get_p_and_interval(stats.ttest_1samp(y, 400)),
    "welch": lambda y1, y2: get_p_and_interval(stats.ttest_ind(y2, y1, equal_var=False)),
    "paired_t": lambda pre, post: get_p_and_interval(stats.ttest_rel(post, pre)),
    "unpaired": lambda pre, post: get_p_and_interval(stats.ttest_ind(post, pre, equal_var=False)),
    **dict.fromkeys(["change_scores", "each_post_test"], compare_changes),
    **dict.fromkeys(["k_groups.unadjusted", "bonferroni", "holm"], compare_all_pairs),
    "cluster_means": lambda y1, cluster1, y2, cluster2: get_p_and_interval(
        stats.ttest_ind(compute_cluster_means(y2, cluster2), compute_cluster_means(y1, cluster1))
    ),
    "post_only": lambda post1, post2: get_p_and_interval(stats.ttest_ind(post2, post1, equal_var=False)),
    **dict.fromkeys(
        ["student", "naive", "two_groups_covariate.unadjusted"],
        lambda y1, y2: get_p_and_interval(stats.ttest_ind(y2, y1)),
    ),
    "root": lambda y1, y2: get_p_and_interval(stats.ttest_ind(np.sqrt(y2), np.sqrt(y1), equal_var=False)),
    "one_sample.bootstrap": lambda y: run_bootstrap(np.mean, y),
    "paired.bootstrap": lambda pre, post: run_bootstrap(np.mean, post - pre),
    "two_groups.bootstrap": lambda y1, y2: run_bootstrap(lambda a, b, axis: b.mean(axis) - a.mean(axis), y1, y2),
    "mediation.bootstrap": lambda x, m, y: run_bootstrap(estimate_indirect_effect, x, m, y, paired=True),
    "mann_whitney": lambda y1, y2: stats.mannwhitneyu(y2, y1, method="asymptotic"),
    "kolmogorov_smirnov": lambda y1, y2: stats.ks_2samp(y1, y2),
    "one_sample.signed_rank": lambda y: stats.wilcoxon(y - 400, method="asymptotic"),
    "paired.signed_rank": lambda pre, post: stats.wilcoxon(post - pre, method="asymptotic"),
    "one_sample.sign": lambda y: (stats.binom.cdf((y > 400).sum(0), len(y), 0.5), np.sort(y, axis=0)),
    "paired.sign": lambda pre, post: stats.binom.cdf((post > pre).sum(0), len(pre), 0.5),
    "two_groups.levene": lambda y1, y2: stats.levene(y1, y2, center="mean"),
    "two_groups.brown_forsythe": lambda y1, y2: stats.levene(y1, y2),
    "k_groups.levene": lambda y, group: stats.levene(*split_groups(y, group), center="mean"),
    "k_groups.brown_forsythe": lambda y, group: stats.levene(*split_groups(y, group)),
    **dict.fromkeys(["anova", "separate_anovas"], lambda y, group: stats.f_oneway(*split_groups(y, group))),
    "welch_anova": lambda y, group: stats.f_oneway(*split_groups(y, group), equal_var=False),
    "kruskal_wallis": lambda y, group: stats.kruskal(*split_groups(y, group)),
    **dict.fromkeys(["friedman", "kendall_w"], lambda y: stats.friedmanchisquare(*y.swapaxes(0, 1))),
    "fisher_z": lambda x, y: get_p_and_interval(stats.pearsonr(x, y)),
    "retest_correlation": lambda y: get_p_and_interval(stats.pearsonr(y[:, 0], y[:, 1])),
    "calibration": lambda x, y: stats.linregress(x, y),
    "stouffer": lambda z: stats.combine_pvalues(stats.norm.sf(z), "stouffer"),
    **dict.fromkeys(["clopper_pearson", "beta_prior", "jeffreys", "uniform_prior", "haldane"], compute_beta_interval),
    "contingency.pearson": run_chi_square,
    "contingency.likelihood_ratio": lambda counts: run_chi_square(counts, lambda_=0),
    "two_proportions.pearson": lambda events1, events2, n: run_chi_square(build_two_by_two(events1, events2, n)),
    "two_proportions.likelihood_ratio": lambda events1, events2, n: run_chi_square(
        build_two_by_two(events1, events2, n), lambda_=0
    ),
    "mcnemar_exact": lambda pairs: stats.binom.cdf(pairs[0, 1], pairs[0, 1] + pairs[1, 0], 0.5),
}

LOOPED = {
    "two_groups.median_test": lambda y1, y2: stats.median_test(y1, y2),
    "k_groups.median_test": lambda y, group: stats.median_test(*split_groups(y, group)),
    "jonckheere_terpstra": lambda y, group: stats.kendalltau(group, y, method="asymptotic"),
    "tukey": lambda y, group: get_p_and_interval(stats.tukey_hsd(*split_groups(y, group))),
    "proportion.wald": lambda events, n: proportion.proportion_confint(events, n, 0.1),
    "wilson": lambda events, n: proportion.proportion_confint(events, n, 0.1, "wilson"),
    "agresti_coull": lambda events, n: proportion.proportion_confint(events, n, 0.1, "agresti_coull"),
    "newcombe": lambda events1, events2, n: proportion.confint_proportions_2indep(events2, n, events1, n, "newcomb"),
    "contingency.yates": lambda counts: stats.chi2_contingency(counts),
    "two_proportions.yates": lambda events1, events2, n: stats.chi2_contingency(build_two_by_two(events1, events2, n)),
    "contingency.fisher": lambda counts: stats.fisher_exact(counts),
    "two_proportions.fisher": lambda events1, events2, n: stats.fisher_exact(build_two_by_two(events1, events2, n)),
    "odds_ratio": lambda events1, events2, n: tables.Table2x2(
        build_two_by_two(events1, events2, n)
    ).oddsratio_confint(),
    "risk_ratio": lambda events1, events2, n: tables.Table2x2(
        build_two_by_two(events1, events2, n)
    ).riskratio_confint(),
    **dict.fromkeys(["mcnemar", "mcnemar_corrected"], lambda pairs: tables.mcnemar(pairs, exact=False)),
    "stuart_maxwell": lambda pairs: tables.SquareTable(pairs).homogeneity(),
    "cochran_q": lambda y: tables.cochrans_q(y),
    **dict.fromkeys(["ols", "overall_f", "extra_f", "prediction"], lambda x, y: fit_ols(y, x)),
    "hc3": lambda x, y: fit_ols(y, x, cov_type="HC3"),
    "partial": lambda x, y, z: fit_ols(y, x, z),
    **dict.fromkeys(["simple_slopes", "johnson_neyman"], lambda x, w, y: fit_ols(y, x, w, x * w)),
    **dict.fromkeys(
        ["sobel", "joint", "causal_steps", "path_slopes"], lambda x, m, y: (fit_ols(m, x), fit_ols(y, x, m))
    ),
    "common_slope": lambda x1, y1, x2, y2: fit_two_group_ols(y1, y2, (x1, x2)),
    "separate_slopes": lambda x1, y1, x2, y2: (fit_ols(y1, x1), fit_ols(y2, x2)),
    "controlled_trial.ancova": lambda pre1, post1, pre2, post2: fit_two_group_ols(post1, post2, (pre1, pre2)),
    "k_groups.ancova": lambda y, x, group: fit_ols(y, x, encode_dummies(group)),
    "equal_slopes": lambda y, x, group: fit_ols(y, x, encode_dummies(group), x[:, None] * encode_dummies(group)),
    **dict.fromkeys(
        ["type_2", "type_3"], lambda y, a, b: fit_ols(y, encode_dummies(a), encode_dummies(b), encode_dummies(a * b))
    ),
    **dict.fromkeys(["logistic", "firth", "averaged_risks"], lambda y1, y2: fit_glm(sm.Logit, y1, y2)),
    **dict.fromkeys(["poisson", "quasi_poisson"], lambda y1, y2: fit_glm(sm.Poisson, y1, y2)),
    "mixed": fit_mixed,
    **dict.fromkeys(["pillai", "wilks", "hotelling_lawley", "largest_root"], run_manova),
    "hierarchical": lambda y, error: posteriors.fit_hierarchical(y, error),
    "hierarchical_unknown_error": lambda y: posteriors.fit_hierarchical(y),
    "two_classes": lambda y, error: posteriors.fit_two_classes(y, error),
    "two_classes_unknown_error": lambda y: posteriors.fit_two_classes(y),
}

# Loops that beat the library's integrator, but only with a grid that is cut to fit the default design.
TUNED = {
    "two_classes": lambda y, error: posteriors.fit_two_classes_on_grid(y, error),
    "two_classes_unknown_error": lambda y: posteriors.fit_two_classes_on_grid(y),
}
