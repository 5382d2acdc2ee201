name: warfarin_pkpd
description: >
  Warfarin concentration and prothrombin complex activity after one oral dose.
  Time in h, doses in mg, concentrations in mg/L.

compartments:
  depot: {flows: {gut: KTR}}
  gut: {flows: {central: KA}}
  central: {volume: V, clearance: CL}
  response:
    initial: E0
    derivative: KOUT * (E0 * (1 - EMAX * C / (EC50 + C)) - response)

equations:
  C: central / V

parameters:
  KTR: {lower: 0, init: 1.5, unit: 1/h, faster_than: KA}  # swapping the two leaves C as it is
  KA: {lower: 0, init: 0.7, unit: 1/h}
  CL: {lower: 0, unit: L/h}
  V: {lower: 0, unit: L}
  EMAX: {lower: 0, upper: 1, init: 0.9, scale: logit}
  EC50: {lower: 0, unit: mg/L}
  KOUT: {lower: 0, unit: 1/h}
  E0: {lower: 0}
  A: {lower: 0, unit: mg/L}
  B: {lower: 0}
  S: {lower: 0}

random_effects: [KTR, KA, CL, V, EMAX, EC50, KOUT, E0]

observations:
  concentration: {when: DVID == 1, prediction: C, error: "combined(A, B)"}
  activity: {when: DVID == 2, prediction: response, error: additive(S)}

priors:
  KTR: lognormal(0, 1)
  KA: lognormal(0, 1)
  CL: lognormal(log(0.1), 1)
  V: lognormal(log(10), 1)
  EMAX: beta(1, 1)
  EC50: lognormal(0, 1)
  KOUT: lognormal(log(0.1), 1)
  E0: lognormal(log(100), 1)
  A: normal(0, 1)
  B: normal(0, 1)
  S: normal(0, 10)
