name: theophylline
description: One oral dose of theophylline. Time in h, doses in mg, concentrations in mg/L.

compartments:
  depot: {flows: {central: KA}}
  central: {volume: V, clearance: CL}

parameters:
  KA: {lower: 0, faster_than: disposition}
  CL: {lower: 0}
  V: {lower: 0}
  A: {lower: 0}

random_effects: [KA, CL, V]

observations:
  concentration: {prediction: central / V, error: additive(A)}

priors:
  KA: lognormal(0, 1)
  CL: lognormal(log(3), 1)
  V: lognormal(log(30), 1)
  A: normal(0, 2)

variants:
  model:
    plain:
      derived: {ln_KA: log(KA), ln_CL: log(CL), ln_V: log(V)}
    weight:
      data: {ignore: EVID == 0 and TIME == 0}
      parameters: {B: {lower: 0}}
      covariates:
        per_kg: {factor: WT, affects: [CL, V]}
      observations:
        concentration: {error: "combined_linear(A, B)"}
      priors:
        CL: lognormal(log(0.05), 1)
        V: lognormal(log(0.5), 1)
        B: normal(0, 0.5)
