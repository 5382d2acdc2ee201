name: michaelis_menten
description: >
  Saturable elimination after an oral dose.
  Time in h, doses in mg, concentrations in mg/L.
data: data/michaelis_menten.csv

compartments:
  depot: {flows: {central: KA}}
  central: {volume: V, clearance: VMAX / (KM + central / V)}

parameters:
  VMAX: {lower: 0, unit: mg/h}
  KM: {lower: 0, unit: mg/L}
  V: {lower: 0, unit: L}
  KA: {lower: 0, unit: 1/h}
  SIGMA: {lower: 0}

random_effects: [VMAX, V]

observations:
  concentration:
    prediction: central / V
    unit: mg/L
    error: lognormal(SIGMA)

priors:
  VMAX: lognormal(log(20), 1)
  KM: lognormal(log(5), 1)
  V: lognormal(log(50), 1)
  KA: lognormal(0, 1)
  SIGMA: normal(0, 0.5)
