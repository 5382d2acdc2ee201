name: one_comp_mm_elim_abs
description: posteriordb's one subject with saturable elimination. Time in days, dose in mg.

constants: {V: 2}

compartments:
  depot: {flows: {central: KA}}
  central: {volume: V, clearance: VM / (KM + central / V)}

parameters:
  KA: {lower: 0}
  KM: {lower: 0}
  VM: {lower: 0}
  SIGMA: {lower: 0}

observations:
  concentration: {prediction: central / V, error: lognormal(SIGMA)}

priors:
  KA: cauchy(0, 1)
  KM: cauchy(0, 1)
  VM: cauchy(0, 1)
  SIGMA: cauchy(0, 1)
