# CPU nanoseconds for each replicate (draw, fit, test) and the rejection rate. Usage: Rscript missing_data.R WORKLOAD
draw_visits <- function() { # 100 subjects x 4 visits; AR(1) 0.6; 10% drop out before each later visit
  d <- expand.grid(visit = factor(1:4), s = factor(1:100))
  d$arm <- rep(0:1, each = 200)
  d$y <- c(t(chol(0.6^abs(outer(1:4, 1:4, "-")))) %*% matrix(rnorm(400), 4)) + 0.5 * d$arm * (1:4) / 4
  d[as.integer(d$visit) <= 1 + rgeom(100, 0.1)[d$s], ]
}

draw_incomplete <- function() { # n = 100; 30% of x missing completely at random
  x <- rnorm(100)
  y <- 0.3 * x + rnorm(100)
  data.frame(x = replace(x, runif(100) < 0.3, NA), y)
}

test_mmrm <- function() {
  fit <- mmrm::mmrm(y ~ 0 + visit + visit:arm + us(visit | s), draw_visits())
  mmrm::df_1d(fit, c(rep(0, 7), 1))$p_val < 0.05
}

test_imputed <- function(maxit) {
  imputations <- mice::mice(draw_incomplete(), m = 20, method = "norm", maxit = maxit, printFlag = FALSE)
  summary(mice::pool(with(imputations, lm(y ~ x))))$p.value[2] < 0.05
}

run_replicate <- switch(commandArgs(TRUE)[1],
  mmrm = test_mmrm,
  mice = function() test_imputed(5),
  mice_one_pass = function() test_imputed(1)
)
set.seed(1)
invisible(suppressMessages(replicate(3, run_replicate())))
replicate_count <- 50
timing <- system.time(rejections <- replicate(replicate_count, run_replicate()))
cat(1e9 * (timing[["user.self"]] + timing[["sys.self"]]) / replicate_count, mean(rejections), "\n")
