name: oral_two
description: >
  Two compartments after an oral dose, with levels below the limit of quantification.
  Time in h, doses in mg, concentrations in mg/L.
data: data/oral_two.csv

compartments:
  depot: {flows: {central: KA}}
  central: {volume: VC, clearance: CL}
  peripheral: {volume: VP, exchange: {central: Q}}

parameters:
  CL: {lower: 0, unit: L/h}
  VC: {lower: 0, unit: L}
  Q: {lower: 0, unit: L/h}
  VP: {lower: 0, unit: L}
  KA: {lower: 0, unit: 1/h, faster_than: disposition}
  SIGMA: {lower: 0}

random_effects: [CL, VC, KA]

observations:
  concentration:
    prediction: central / VC
    unit: mg/L
    error: lognormal(SIGMA)
    censored: {when: BLQ == 1, below: 0.02}

priors:
  CL: lognormal(log(5), 1)
  VC: lognormal(log(50), 1)
  Q: lognormal(log(5), 1)
  VP: lognormal(log(50), 1)
  KA: lognormal(0, 1)
  SIGMA: normal(0, 0.5)
