name: iv_three
description: >
  Three compartments after an infusion.
  Time in h, doses in mg, concentrations in mg/L.
data: data/iv_three.csv

compartments:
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
  SIGMA: normal(0, 0.5)
