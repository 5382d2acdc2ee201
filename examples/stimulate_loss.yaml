name: stimulate_loss
description: >
  Indirect response: the drug stimulates loss.
  Time in h, doses in mg, concentrations in mg/L.
data: data/stimulate_loss.csv

compartments:
  central: {volume: V, clearance: CL}
  response:
    initial: BASE
    derivative: KIN - KOUT * (1 + stimulation) * response

equations:
  C: central / V
  KIN: BASE * KOUT
  stimulation: SMAX * C / (SC50 + C)

parameters:
  CL: {lower: 0, unit: L/h}
  V: {lower: 0, unit: L}
  BASE: {lower: 0}
  KOUT: {lower: 0, unit: 1/h}
  SMAX: {lower: 0}
  SC50: {lower: 0, unit: mg/L}
  SIGMA: {lower: 0}
  SIGMA_R: {lower: 0}

random_effects: [CL, V, BASE]

observations:
  concentration: {when: DVID == 1, prediction: C, error: lognormal(SIGMA), unit: mg/L}
  response: {when: DVID == 2, prediction: response, error: lognormal(SIGMA_R)}

priors:
  CL: lognormal(log(5), 1)
  V: lognormal(log(50), 1)
  BASE: lognormal(log(100), 1)
  KOUT: lognormal(log(0.1), 1)
  SMAX: lognormal(0, 1)
  SC50: lognormal(0, 1)
  SIGMA: normal(0, 0.5)
  SIGMA_R: normal(0, 0.5)
