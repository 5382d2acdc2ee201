name: metrum_pk
description: Metrum Research Group's demonstration drug. Time in h, doses in mg, levels in ng/mL.

compartments:
  depot: {flows: {central: KA}}
  central: {volume: V, clearance: CL}
  peripheral: {volume: VP, exchange: {central: Q}}

parameters:
  KA: {lower: 0, faster_than: disposition}
  V: {lower: 0}
  CL: {lower: 0}
  VP: {lower: 0}
  Q: {lower: 0}
  WT_CL: 0.75
  WT_V: 1
  SIGMA: {lower: 0}

covariates:
  WT_CL: {column: WT, form: allometric, reference: 70, affects: [CL, Q]}
  WT_V: {column: WT, form: allometric, reference: 70, affects: [V, VP]}

random_effects:
  KA: {block: Omega}
  V: {block: Omega}
  CL: {block: Omega}

derived:
  ln_KA: log(KA)
  ln_V: log(V)
  ln_CL: log(CL)
  ln_VP: log(VP)
  ln_Q: log(Q)
  sigma_squared: SIGMA^2

observations:
  concentration: {prediction: 1000 * central / V, error: proportional(SIGMA)}

priors:
  KA: lognormal(0, 1)
  V: lognormal(log(50), 1)
  CL: lognormal(log(5), 1)
  VP: lognormal(log(50), 1)
  Q: lognormal(log(5), 1)
  SIGMA: normal(0, 0.5)
  Omega: lkj(1)

variants:
  model:
    run102: {}
    run106:
      parameters: {EGFR_CL: {}, AGE_CL: {}, ALB_CL: {}}
      covariates:
        EGFR_CL: {column: EGFR, form: power, reference: 90, affects: CL}
        AGE_CL: {column: AGE, form: power, reference: 35, affects: CL}
        ALB_CL: {column: ALB, form: power, reference: 4.5, affects: CL}
      priors: {EGFR_CL: "normal(0, 2)", AGE_CL: "normal(0, 2)", ALB_CL: "normal(0, 2)"}
