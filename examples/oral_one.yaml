name: oral_one
description: >
  One compartment with repeated oral doses and allometric weight.
  Time in h, doses in mg, concentrations in mg/L.
data: data/oral_one.csv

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
