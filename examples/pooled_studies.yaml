name: pooled_studies
description: >
  Eight small studies, whose typical clearances differ.
  Time in h, doses in mg, concentrations in mg/L.
data: data/pooled_studies.csv

compartments:
  central: {volume: V, clearance: CL}

parameters:
  CL: {lower: 0, unit: L/h}
  V: {lower: 0, unit: L}
  SIGMA: {lower: 0}

random_effects:
  CL: {}
  V: {}
  CL_STUDY: {affects: CL, group: STUDY}

observations:
  concentration:
    prediction: central / V
    error: lognormal(SIGMA)

priors:
  CL: lognormal(log(5), 1)
  V: lognormal(log(50), 1)
  SIGMA: normal(0, 0.5)
  omega_CL_STUDY: normal(0, 0.5)
