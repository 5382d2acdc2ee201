name: bcva_patient
description: "One patient's visual acuity in ETDRS letters: a turnover process on the logit scale, driven by a washing-out drug whose effect wanes. Time in days.\n"
data:
  file: data.csv
constants:
  start_t: 0
  lconc0: log(30)
  K: 0.045
  hill: 1.5
  r180: 0.4
  beta: 0.5
  sigma_prior_scale: 5
initial_time: start_t
compartments:
  R: {initial: R0, derivative: k_in - k_out * (R - stimulus)}
equations:
  lconc: lconc0 - K * (t - start_t)
  emax: emax0 * (r180 + (1 - r180) * exp(-beta * t / 30))
  stimulus: emax * inv_logit(hill * (lconc - lec50))
parameters:
  k_in: {lower: 0}
  k_out: {lower: 0}
  emax0: {lower: 0}
  lec50: {}
  R0: {}
  sigma: {lower: 0}
observations:
  bcva: {prediction: 100 * inv_logit(R), error: additive(sigma)}
priors:
  k_in: normal(0.05, 0.02)
  k_out: normal(0.04, 0.01)
  emax0: normal(0.8, 0.3)
  lec50: normal(log(6), 0.5)
  R0: normal(0, 1)
  sigma: normal(0, sigma_prior_scale)
