name: friberg
description: >
  Friberg's model of myelosuppression.
  Time in h, doses in mg, concentrations in mg/L, neutrophils in 10^9/L.
data: data/friberg.csv

compartments:
  central: {volume: V, clearance: CL}
  dividing:
    initial: BASE
    derivative: KTR * dividing * ((1 - SLOPE * C) * (BASE / circulating)^GAMMA - 1)
  maturing1: {initial: BASE, derivative: KTR * (dividing - maturing1)}
  maturing2: {initial: BASE, derivative: KTR * (maturing1 - maturing2)}
  maturing3: {initial: BASE, derivative: KTR * (maturing2 - maturing3)}
  circulating: {initial: BASE, derivative: KTR * (maturing3 - circulating)}

equations:
  C: central / V
  KTR: 4 / MTT

parameters:
  CL: {lower: 0, unit: L/h}
  V: {lower: 0, unit: L}
  BASE: {lower: 0, unit: 10^9/L}
  MTT: {lower: 0, unit: h}
  SLOPE: {lower: 0, unit: L/mg}
  GAMMA: {lower: 0}
  SIGMA: {lower: 0}
  SIGMA_N: {lower: 0}

random_effects: [CL, BASE, SLOPE]

observations:
  concentration: {when: DVID == 1, prediction: C, error: lognormal(SIGMA), unit: mg/L}
  neutrophils: {when: DVID == 2, prediction: circulating, error: lognormal(SIGMA_N)}

priors:
  CL: lognormal(log(5), 1)
  V: lognormal(log(50), 1)
  BASE: lognormal(log(5), 0.5)
  MTT: lognormal(log(125), 0.3)
  SLOPE: lognormal(0, 1)
  GAMMA: lognormal(log(0.17), 0.3)
  SIGMA: normal(0, 0.5)
  SIGMA_N: normal(0, 0.5)
