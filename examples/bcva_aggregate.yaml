name: bcva_aggregate
description: >
  Visual acuity of 24 patients, with the published means of an arm of 150.
  DELTA is that arm's difference in the log of the maximum effect.
  Time in days, doses in mg, concentrations in mg/L.
data: data/bcva_aggregate.csv

aggregate_data:
  file: data/bcva_aggregate_means.csv
  shifts: {emax0: DELTA}
  virtual_subjects: 32

constants: {K: 0.077, V: 0.004, hill: 1, r180: 0.4, beta: 0.5}

compartments:
  eye: {flows: {out: K}}
  R:
    initial: R0
    derivative: k_in - k_out * (R - stimulus)

equations:
  emax: emax0 * (r180 + (1 - r180) * exp(-beta * t / 30))
  stimulus: emax * hill_curve(eye / V, exp(lec50), hill)

parameters:
  k_in: {lower: 0, init: 0.002}
  k_out: {lower: 0}
  emax0: {lower: 0}
  lec50: {}
  R0: {}
  sigma: {lower: 0}
  DELTA: {}

random_effects: [R0, emax0]

observations:
  bcva:
    prediction: 100 * inv_logit(R)
    error: additive(sigma)

priors:
  k_in: normal(0, 0.02)
  k_out: normal(0.04, 0.01)
  emax0: normal(0.8, 0.3)
  lec50: normal(log(6), 0.5)
  R0: normal(0, 1)
  sigma: normal(0, 5)
  DELTA: normal(0, 0.5)
  omega_R0: normal(0, 1)
  omega_emax0: normal(0, 1)
