name: oral_three
description: >
  Three compartments with bioavailability, from oral and intravenous doses.
  Time in h, doses in mg, concentrations in mg/L.
data: data/oral_three.csv

compartments:
  depot: {flows: {central: KA}, bioavailability: F}
  central: {volume: VC, clearance: CL}
  shallow: {volume: V2, exchange: {central: Q2}}
  deep: {volume: V3, exchange: {central: Q3}}

parameters:
  CL: {lower: 0, unit: L/h}
  VC: {lower: 0, unit: L}
  Q2: {lower: 0, unit: L/h}
  V2: {lower: 0, unit: L}
  Q3: {lower: 0, unit: L/h}
  V3: {lower: 0, unit: L}
  KA: {lower: 0, unit: 1/h}
  F: {lower: 0, upper: 1}
  SIGMA: {lower: 0}

random_effects: [CL, VC]

observations:
  concentration:
    prediction: central / VC
    unit: mg/L
    error: lognormal(SIGMA)

priors:
  CL: lognormal(log(5), 1)
  VC: lognormal(log(10), 0.5)
  # The two peripheral compartments could swap roles; only these priors tell them apart.
  Q2: lognormal(log(10), 0.5)
  V2: lognormal(log(20), 0.5)
  Q3: lognormal(log(2), 0.5)
  V3: lognormal(log(100), 0.5)
  KA: lognormal(0, 1)
  F: beta(2, 2)
  SIGMA: normal(0, 0.5)
