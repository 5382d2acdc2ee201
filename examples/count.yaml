name: count
description: >
  Seizures a week, as overdispersed counts that fall with the dose.
  Time in weeks, DOSE in mg a day.
data: data/count.csv

parameters:
  BASE: {lower: 0, unit: per week}
  IMAX: {lower: 0, upper: 1}
  ID50: {lower: 0, unit: mg/day}
  SHAPE: {lower: 0}

random_effects: [BASE]

equations:
  expected: BASE * (1 - IMAX * DOSE / (ID50 + DOSE))

observations:
  seizures:
    distribution: neg_binomial_2(expected, SHAPE)

priors:
  BASE: lognormal(log(10), 1)
  IMAX: beta(2, 2)
  ID50: lognormal(log(50), 1)
  SHAPE: lognormal(log(5), 1)
