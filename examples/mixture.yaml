name: mixture
description: >
  Slow and fast metabolizers, as latent classes.
  Time in h, doses in mg, concentrations in mg/L.
data: data/mixture.csv

compartments:
  depot: {flows: {central: KA}}
  central: {volume: V, clearance: CL}

mixture:
  name: POP
  classes: {slow: P_SLOW, fast: 1 - P_SLOW}

parameters:
  CL: {lower: 0, unit: L/h}
  V: {lower: 0, unit: L}
  KA: {lower: 0, unit: 1/h, faster_than: disposition}
  SLOW_RATIO: {lower: 0, upper: 1}
  P_SLOW: {lower: 0, upper: 1}
  SIGMA: {lower: 0}

covariates:
  metabolism: {factor: SLOW_RATIO if POP == "slow" else 1, affects: CL}

random_effects: [CL, V]

observations:
  concentration:
    prediction: central / V
    error: lognormal(SIGMA)

priors:
  CL: lognormal(log(5), 1)
  V: lognormal(log(50), 1)
  KA: lognormal(0, 1)
  SLOW_RATIO: beta(2, 3)
  P_SLOW: beta(2, 2)
  SIGMA: normal(0, 0.5)
