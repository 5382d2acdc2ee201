name: circadian
description: >
  A hormone with a daily rhythm, a skewed error and outlying subjects.
  It is higher during sleep, from 0 to 6 h of each day. Time in h since midnight.
data: data/circadian.csv

parameters:
  MESOR: {lower: 0, unit: nmol/L}
  AMPLITUDE: {lower: 0, upper: 1}
  PEAK: {lower: 0, upper: 24, unit: h}
  SLEEP: {}
  SIGMA: {lower: 0}
  POWER: {init: 0.5}

random_effects:
  MESOR: {df: 4}

equations:
  rhythm: 1 + AMPLITUDE * cos(2 * pi * (t - PEAK) / 24)

observations:
  hormone:
    prediction: MESOR * rhythm * exp(SLEEP * (mod(t, 24) < 6))
    error: box_cox(SIGMA, POWER)

priors:
  MESOR: lognormal(log(2), 1)
  AMPLITUDE: beta(2, 2)
  PEAK: normal(9, 3)
  SLEEP: normal(0, 0.5)
  SIGMA: normal(0, 0.5)
  POWER: normal(0.5, 0.5)
