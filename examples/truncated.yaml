name: truncated
description: >
  Low concentrations with an error that is truncated at 0 (M4).
  FLAG is 1 below the limit of detection, and 2 between that and the limit of quantification.
  Time in h, doses in mg, concentrations in mg/L.
data: data/truncated.csv

constants: {LOD: 0.1, LLOQ: 0.3}

compartments:
  central: {volume: V, clearance: CL}

parameters:
  CL: {lower: 0, unit: L/h}
  V: {lower: 0, unit: L}
  GENOTYPE_CL: {}
  SIGMA: {lower: 0, unit: mg/L}

covariates:
  GENOTYPE_CL:
    {column: GENOTYPE, form: categorical, reference: normal, levels: [poor, rapid], affects: CL}

random_effects: [CL, V]

observations:
  concentration:
    prediction: central / V
    error: additive(SIGMA)
    truncated: {lower: 0}
    censored:
      - {when: FLAG == 1, below: LOD}
      - {when: FLAG == 2, between: [LOD, LLOQ]}

priors:
  CL: lognormal(log(5), 1)
  V: lognormal(log(50), 1)
  GENOTYPE_CL: normal(0, 1)
  SIGMA: normal(0, 0.5)
