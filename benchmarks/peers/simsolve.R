# SimDesign's SimSolve on two groups at d = 0.5 and 80% power. Prints one JSON line.
suppressMessages(library(SimDesign))
seconds <- system.time(solved <- SimSolve(
  createDesign(N = NA), interval = c(10, 500), b = 0.8, verbose = FALSE, save = FALSE,
  generate = function(condition, fixed_objects) list(a = rnorm(condition$N), b = rnorm(condition$N, 0.5)),
  analyse = function(condition, dat, fixed_objects) c(p = t.test(dat$a, dat$b, var.equal = TRUE)$p.value),
  summarise = function(condition, results, fixed_objects) EDR(results, alpha = 0.05)))[["elapsed"]]
cat(jsonlite::toJSON(list(seconds = seconds, n = solved$N), auto_unbox = TRUE), "\n")
