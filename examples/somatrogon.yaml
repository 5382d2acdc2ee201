name: somatrogon
description: >
  Weekly subcutaneous somatrogon in children (Wang et al. 2025, doi:10.1002/psp4.13279),
  on a simulated trial of the same design. Time in h, doses in mg, concentrations in ng/mL.
data: {file: data/somatrogon_phase2.csv, units: {WT: kg, AMT: mg}}

compartments:
  depot: {flows: {central: KA}, lag: LAG}
  central: {volume: VC, clearance: CL}
  peripheral: {volume: VP, exchange: {central: Q}}

parameters:
  CL: {lower: 0, init: 0.472, unit: L/h}
  Q: {lower: 0, init: 0.0135, unit: L/h}
  VC: {lower: 0, init: 10.9, unit: L}
  VP: {lower: 0, init: 2.37, unit: L}
  KA: {lower: 0, init: 0.313, unit: 1/h, faster_than: disposition}
  LAG: {lower: 0, init: 0.353, unit: h}
  WT_CL: {lower: 0, init: 1.26}
  WT_V: {lower: 0, init: 1.74}
  ADA_CL: {lower: -1, init: -0.258}
  SIGMA: {lower: 0, init: 0.55}

covariates:
  WT_CL: {column: WT, form: allometric, reference: 15, affects: [CL, Q]}
  WT_V: {column: WT, form: allometric, reference: 15, affects: [VC, VP]}
  ADA_CL: {column: ADAT, form: proportional, affects: CL}

random_effects:
  CL: {block: Omega}
  VC: {block: Omega}
  KA: {block: Omega}
  ADA: {block: Omega, affects: CL, times: ADAT}

observations:
  concentration:
    prediction: 1000 * central / VC
    error: lognormal(SIGMA)
    unit: ng/mL

priors:
  CL: normal(0.472, 2)
  Q: normal(0.0135, 0.1)
  VC: normal(10.9, 3)
  VP: normal(2.37, 3)
  KA: normal(0.313, 1)
  LAG: normal(0.353, 1)
  WT_CL: normal(1.26, 3)
  WT_V: normal(1.74, 3)
  ADA_CL: normal(-0.258, 3)
  SIGMA: normal(0.55, 1)
  Omega: wishart(5, diag(0.1, 0.1, 0.1, 0.1))

variants:
  prior_set:
    moderate: {}
    uniform:
      priors:
        CL: uniform(0, 5)
        Q: uniform(0, 5)
        VC: uniform(0, 20)
        VP: uniform(0, 20)
        KA: uniform(0, 5)
        LAG: uniform(0, 5)
        WT_CL: uniform(0, 5)
        WT_V: uniform(0, 5)
        ADA_CL: uniform(-1, 5)
        SIGMA: uniform(0, 5)
    informative:
      priors:
        CL: normal(0.472, 0.5)
        Q: normal(0.0135, 0.05)
        VC: normal(10.9, 1)
        VP: normal(2.37, 1)
        KA: normal(0.313, 0.5)
        LAG: normal(0.353, 0.5)
        WT_CL: normal(1.26, 1)
        WT_V: normal(1.74, 1)
        ADA_CL: normal(-0.258, 1)
        SIGMA: normal(0.55, 0.5)
  form:
    auto: {}
    centered: {parameterization: centered}
    semi_centered: {parameterization: semi_centered}
    non_centered: {parameterization: non_centered}
