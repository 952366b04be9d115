# rpact's CPU time for each replicate of a trial with three looks, on one core.
# Usage: Rscript with_rpact.R WORKLOAD. It prints the nanoseconds and the power.
suppressMessages(library(rpact))
design <- getDesignGroupSequential(kMax = 3, typeOfDesign = "asOF")
workloads <- list(
  means = function(replicates) getSimulationMeans(
    design, alternative = 0.4, plannedSubjects = c(66, 134, 200), maxNumberOfIterations = replicates
  )$overallReject,
  logrank = function(replicates) getSimulationSurvival(
    design, lambda2 = 0.1, hazardRatio = 0.7, directionUpper = FALSE, accrualTime = c(0, 12),
    maxNumberOfSubjects = 200, plannedEvents = c(40, 80, 120), maxNumberOfIterations = replicates,
    longTimeSimulationAllowed = TRUE
  )$overallReject
)
simulate_trials <- workloads[[commandArgs(TRUE)[1]]]

time_trials <- function(replicates) {
  times <- system.time(power <- simulate_trials(replicates))
  c(seconds = times[["user.self"]] + times[["sys.self"]], power = power)
}

replicates <- 1000
invisible(time_trials(replicates))
while (time_trials(replicates)[["seconds"]] < 0.8) replicates <- replicates * 2
rounds <- replicate(3, time_trials(replicates))
cat(1e9 * min(rounds["seconds", ]) / replicates, mean(rounds["power", ]), "\n")
