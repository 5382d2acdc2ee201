name: iv_one
description: >
  One compartment after an intravenous bolus.
  Time in h, doses in mg, concentrations in mg/L.
data: data/iv_one.csv

compartments:
  central: {volume: V, clearance: CL}

parameters:
  CL: {lower: 0, unit: L/h}
  V: {lower: 0, unit: L}
  SIGMA: {lower: 0}

random_effects: [CL, V]

derived:
  half_life: log(2) * V / CL

observations:
  concentration:
    prediction: central / V
    unit: mg/L
    error: proportional(SIGMA)

priors:
  CL: lognormal(log(5), 1)
  V: lognormal(log(50), 1)
  SIGMA: normal(0, 0.5)
