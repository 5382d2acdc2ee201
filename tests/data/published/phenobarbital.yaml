name: phenobarbital
description: Repeated boluses of phenobarbital in neonates. Time in h, concentrations in mg/L.

compartments:
  central: {volume: V, clearance: CL}

parameters:
  CL: {lower: 0}
  V: {lower: 0}
  SIGMA: {lower: 0}

random_effects: [CL, V]

observations:
  concentration: {prediction: central / V, error: proportional(SIGMA)}

priors:
  CL: lognormal(log(0.005), 1)
  V: lognormal(0, 1)
  SIGMA: normal(0, 0.5)

variants:
  model:
    covariates:
      parameters: {APGAR_V: {lower: -1}}
      covariates:
        per_kg: {factor: WT, affects: [CL, V]}
        APGAR_V: {column: APGR < 5, form: proportional, affects: V}
      derived: {sigma_squared: SIGMA^2}
      priors: {APGAR_V: "normal(0, 1)"}
    correlated:
      random_effects: {CL: {block: Omega}, V: {block: Omega}}
      observations:
        concentration: {error: additive(SIGMA)}
      derived: {ln_CL: log(CL), ln_V: log(V)}
      priors: {SIGMA: "normal(0, 10)", Omega: lkj(1)}
