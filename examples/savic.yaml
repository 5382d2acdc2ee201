name: savic
description: >
  Savic's transit model, with an estimated count of transit compartments.
  The delay before the depot is gamma-distributed, with mean MTT and shape NTR + 1.
  Time in h, doses in mg, concentrations in mg/L.
data: data/savic.csv

compartments:
  depot: {flows: {central: KA}, transit: {count: NTR, mean_time: MTT}}
  central: {volume: V, clearance: CL}

parameters:
  CL: {lower: 0, unit: L/h}
  V: {lower: 0, unit: L}
  KA: {lower: 0, unit: 1/h, faster_than: disposition}
  MTT: {lower: 0, unit: h}
  NTR: {lower: 0}
  SIGMA_ADD: {lower: 0, unit: mg/L}
  SIGMA_PROP: {lower: 0}

random_effects: [CL, V, MTT]

observations:
  concentration:
    prediction: central / V
    unit: mg/L
    error: combined(SIGMA_ADD, SIGMA_PROP)

priors:
  CL: lognormal(log(5), 1)
  V: lognormal(log(50), 1)
  KA: lognormal(0, 0.5)
  MTT: lognormal(0, 1)
  NTR: lognormal(log(5), 1)
  SIGMA_ADD: lognormal(log(0.02), 1)
  SIGMA_PROP: normal(0, 0.5)
