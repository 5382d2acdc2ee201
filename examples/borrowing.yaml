name: borrowing
description: >
  Ten sparsely sampled children, with an adult study as a robust prior.
  That prior is `stangen prior` of the fit of oral_one.
  Time in h, doses in mg, concentrations in mg/L.
data: data/borrowing.csv

compartments:
  depot: {flows: {central: KA}}
  central: {volume: V, clearance: CL}

parameters:
  CL: {lower: 0, unit: L/h}
  V: {lower: 0, unit: L}
  KA: {lower: 0, unit: 1/h, faster_than: disposition}
  WT_CL: 0.75
  WT_V: 1
  SIGMA: {lower: 0}

covariates:
  WT_CL: {column: WT, form: allometric, reference: 70, affects: CL}
  WT_V: {column: WT, form: allometric, reference: 70, affects: V}

random_effects: [CL, V, KA]

observations:
  concentration:
    prediction: central / V
    unit: mg/L
    error: lognormal(SIGMA)

priors:
  CL: lognormal(log(5), 1)
  V: lognormal(log(50), 1)
  KA: lognormal(0, 1)
  SIGMA: normal(0, 0.5)

joint_prior:
  file: data/borrowing_adults.yaml
  weight: 0.8

variants:
  weight:
    w80: {}
    w20: {joint_prior: {weight: 0.2}}
    w0: {joint_prior: {weight: 0}}
