name: warfarin_pk
description: One oral dose of warfarin, with a lag. Time in h, doses in mg, concentrations in mg/L.

compartments:
  depot: {flows: {central: KA}, lag: LAG}
  central: {volume: V, clearance: CL}

parameters:
  LAG: {lower: 0, init: 0.5}
  KA: {lower: 0, faster_than: disposition}
  V: {lower: 0}
  CL: {lower: 0}
  A: {lower: 0}
  B: {lower: 0}

random_effects: [LAG, KA, V, CL]

observations:
  concentration: {prediction: central / V, error: "combined_linear(A, B)"}

priors:
  LAG: lognormal(0, 1)
  KA: lognormal(0, 1)
  V: lognormal(log(10), 1)
  CL: lognormal(log(0.1), 1)
  A: normal(0, 1)
  B: normal(0, 0.5)

variants:
  model:
    plain: {}
    weight:
      parameters: {WT_V: {}, WT_CL: {}}
      covariates:
        WT_V: {column: WT, form: allometric, reference: 70, affects: V}
        WT_CL: {column: WT, form: allometric, reference: 70, affects: CL}
      priors: {WT_V: "normal(0, 2)", WT_CL: "normal(0, 2)"}
