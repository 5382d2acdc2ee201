name: target_mediated
description: >
  Target-mediated disposition of an antibody, with binding at quasi-steady state.
  Total drug and total target are measured. Time in days, doses in nmol, concentrations in nM.
data: data/target_mediated.csv

compartments:
  drug: {derivative: -CL * free - KINT * bound * V}  # total amount
  ligand:  # total concentration of the target
    initial: BASE
    derivative: KDEG * (BASE - (ligand - bound)) - KINT * bound

equations:
  excess: drug / V - ligand - KSS
  free: (excess + sqrt(excess^2 + 4 * KSS * drug / V)) / 2
  bound: ligand * free / (KSS + free)

parameters:
  CL: {lower: 0, unit: L/day}
  V: {lower: 0, unit: L}
  BASE: {lower: 0, unit: nM}
  KSS: {lower: 0, unit: nM}
  KDEG: {lower: 0, unit: 1/day}
  KINT: {lower: 0, unit: 1/day}
  SIGMA: {lower: 0}
  SIGMA_T: {lower: 0}

random_effects: [CL, V, BASE]

observations:
  total_drug: {when: DVID == 1, prediction: drug / V, error: lognormal(SIGMA)}
  total_target: {when: DVID == 2, prediction: ligand, error: lognormal(SIGMA_T)}

priors:
  CL: lognormal(log(0.2), 0.5)
  V: lognormal(log(3), 0.5)
  BASE: lognormal(log(5), 1)
  KSS: lognormal(log(5), 1)
  KDEG: lognormal(log(0.5), 0.5)
  KINT: lognormal(log(0.1), 0.5)
  SIGMA: normal(0, 0.5)
  SIGMA_T: normal(0, 0.5)
