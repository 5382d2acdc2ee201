name: rich_pk
description: >
  Densely sampled oral PK with covariates, correlated effects and censoring.
  The structure and priors are those of Metrum Research Group's Torsten example.
  Time in h, doses in mg, concentrations in ng/mL.
data: data/rich_pk.csv

compartments:
  depot: {flows: {central: KA}}
  central: {volume: VC, clearance: CL}
  peripheral: {volume: VP, exchange: {central: Q}}

parameters:
  CL: {lower: 0, init: 5}
  Q: {lower: 0, init: 5}
  VC: {lower: 0, init: 50}
  VP: {lower: 0, init: 100}
  KA: {lower: 0, init: 2, faster_than: disposition}
  WT_CL: 0.75
  WT_V: 1
  EGFR_CL: {}
  AGE_CL: {}
  ALB_CL: {}
  SIGMA: {lower: 0, init: 0.25}

covariates:
  WT_CL: {column: WT, form: allometric, reference: 70, affects: [CL, Q]}
  WT_V: {column: WT, form: allometric, reference: 70, affects: [VC, VP]}
  EGFR_CL: {column: EGFR, form: power, reference: 90, affects: CL}
  AGE_CL: {column: AGE, form: power, reference: 35, affects: CL}
  ALB_CL: {column: ALB, form: power, reference: 4.5, affects: CL}

random_effects:
  CL: {block: Omega}
  Q: {block: Omega}
  VC: {block: Omega}
  VP: {block: Omega}
  KA: {block: Omega}

observations:
  concentration:
    prediction: 1000 * central / VC
    error: lognormal(SIGMA)
    censored: {when: BLQ == 1, below: 10}

priors:
  CL: normal(0, 10)
  Q: normal(0, 10)
  VC: normal(0, 50)
  VP: normal(0, 100)
  KA: normal(0, 3)
  EGFR_CL: normal(0, 2)
  AGE_CL: normal(0, 2)
  ALB_CL: normal(0, 2)
  SIGMA: normal(0, 0.5)
  Omega: lkj(2)
  omega_CL: normal(0, 0.5)
  omega_Q: normal(0, 0.5)
  omega_VC: normal(0, 0.5)
  omega_VP: normal(0, 0.5)
  omega_KA: normal(0, 0.5)
