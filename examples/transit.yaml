name: transit
description: >
  Delayed absorption through a chain of transit compartments.
  MTT is the mean delay before the depot, over count + 1 transfers.
  Time in h, doses in mg, concentrations in mg/L.
data: data/transit.csv

compartments:
  depot: {flows: {central: KA}, transit: {count: 3, mean_time: MTT}}
  central: {volume: V, clearance: CL}

parameters:
  CL: {lower: 0, unit: L/h}
  V: {lower: 0, unit: L}
  KA: {lower: 0, unit: 1/h, faster_than: disposition}
  MTT: {lower: 0, unit: h}
  SIGMA: {lower: 0}

random_effects: [CL, V, MTT]

observations:
  concentration:
    prediction: central / V
    unit: mg/L
    error: lognormal(SIGMA)

priors:
  CL: lognormal(log(5), 1)
  V: lognormal(log(50), 1)
  KA: lognormal(0, 1)
  MTT: lognormal(0, 1)
  SIGMA: normal(0, 0.5)
