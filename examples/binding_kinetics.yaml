name: binding_kinetics
description: >
  Full target-mediated disposition of an antibody, with binding in minutes and elimination in weeks.
  Free drug and total target are measured. Time in days, doses in nmol, concentrations in nM.
data: data/binding_kinetics.csv

constants:
  KON: 50  # 1/nM/day, as measured in vitro

compartments:
  central: {derivative: -(CL + Q) * free + Q / VP * peripheral - binding * VC}
  peripheral: {derivative: Q * free - Q / VP * peripheral}
  ligand: {initial: BASE, derivative: KDEG * (BASE - ligand) - binding}
  bound: {derivative: binding - KINT * bound}

equations:
  free: central / VC
  binding: KON * (free * ligand - KD * bound)

parameters:
  CL: {lower: 0, unit: L/day}
  VC: {lower: 0, unit: L}
  Q: {lower: 0, unit: L/day}
  VP: {lower: 0, unit: L}
  BASE: {lower: 0, unit: nM}
  KD: {lower: 0, unit: nM}
  KDEG: {lower: 0, unit: 1/day}
  KINT: {lower: 0, unit: 1/day}
  SIGMA: {lower: 0}
  SIGMA_T: {lower: 0}

random_effects: [CL, VC, BASE]

observations:
  free_drug: {when: DVID == 1, prediction: free, error: lognormal(SIGMA)}
  total_target: {when: DVID == 2, prediction: ligand + bound, error: lognormal(SIGMA_T)}

priors:
  CL: lognormal(log(0.2), 0.5)
  VC: lognormal(log(3), 0.5)
  Q: lognormal(log(0.5), 0.5)
  VP: lognormal(log(3), 0.5)
  BASE: lognormal(log(3), 1)
  KD: lognormal(log(0.5), 1)
  KDEG: lognormal(0, 0.5)
  KINT: lognormal(log(0.3), 0.5)
  SIGMA: normal(0, 0.5)
  SIGMA_T: normal(0, 0.5)
