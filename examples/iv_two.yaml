name: iv_two
description: >
  Two compartments after an infusion, with correlated effects.
  Time in h, doses in mg, concentrations in mg/L.
data: data/iv_two.csv

compartments:
  central: {volume: VC, clearance: CL}
  peripheral: {volume: VP, exchange: {central: Q}}

parameters:
  CL: {lower: 0, unit: L/h}
  VC: {lower: 0, unit: L}
  Q: {lower: 0, unit: L/h}
  VP: {lower: 0, unit: L}
  SIGMA: {lower: 0}

random_effects:
  CL: {block: Omega}
  VC: {block: Omega}

observations:
  concentration:
    prediction: central / VC
    unit: mg/L
    error: lognormal(SIGMA)

priors:
  CL: lognormal(log(5), 1)
  VC: lognormal(log(20), 1)
  Q: lognormal(log(5), 1)
  VP: lognormal(log(50), 1)
  SIGMA: normal(0, 0.5)
  Omega: lkj(2)
