name: effect_compartment
description: >
  An Emax effect that trails the concentration, through an effect compartment.
  Time in h, doses in mg, concentrations in mg/L.
data: data/effect_compartment.csv

compartments:
  central: {volume: V, clearance: CL}
  site: {derivative: KE0 * (central / V - site)}  # holds a concentration

parameters:
  CL: {lower: 0, unit: L/h}
  V: {lower: 0, unit: L}
  KE0: {lower: 0, unit: 1/h}
  EMAX: {lower: 0}
  EC50: {lower: 0, unit: mg/L}
  SIGMA: {lower: 0}
  SIGMA_E: {lower: 0}

random_effects: [CL, V, EC50]

observations:
  concentration: {when: DVID == 1, prediction: central / V, error: lognormal(SIGMA), unit: mg/L}
  effect: {when: DVID == 2, prediction: EMAX * site / (EC50 + site), error: additive(SIGMA_E)}

priors:
  CL: lognormal(log(5), 1)
  V: lognormal(log(50), 1)
  KE0: lognormal(0, 1)
  EMAX: lognormal(log(100), 0.5)
  EC50: lognormal(0, 1)
  SIGMA: normal(0, 0.5)
  SIGMA_E: normal(0, 10)
