name: zero_order
description: >
  Zero-order absorption over an estimated duration.
  The doses have RATE -2. Time in h, doses in mg, concentrations in mg/L.
data: data/zero_order.csv

compartments:
  central: {volume: V, clearance: CL, duration: D}

parameters:
  CL: {lower: 0, unit: L/h}
  V: {lower: 0, unit: L}
  D: {lower: 0, unit: h}
  SIGMA: {lower: 0}

random_effects: [CL, V, D]

observations:
  concentration:
    prediction: central / V
    unit: mg/L
    error: lognormal(SIGMA)

priors:
  CL: lognormal(log(5), 1)
  V: lognormal(log(50), 1)
  D: lognormal(log(2), 1)
  SIGMA: normal(0, 0.5)
