name: ordinal
description: >
  A pain score of 1 to 4, by proportional odds in the concentration.
  Time in h, doses in mg, concentrations in mg/L.
data: data/ordinal.csv

constants: {CL: 4, V: 40}

compartments:
  central: {volume: V, clearance: CL}

parameters:
  BASE: {}
  RELIEF: {unit: L/mg}
  GAP2: {lower: 0}
  GAP3: {lower: 0}

random_effects: [BASE]

observations:
  pain:
    distribution: ordered_logistic(BASE - RELIEF * central / V, [0, GAP2, GAP2 + GAP3])

priors:
  BASE: normal(2, 3)
  RELIEF: normal(0, 2)
  GAP2: lognormal(0, 1)
  GAP3: lognormal(0, 1)
  omega_BASE: normal(0, 2)
