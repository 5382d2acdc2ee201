name: parent_metabolite
description: >
  An intravenous drug that is cleared wholly into a measured metabolite.
  Time in h, doses in umol, concentrations in umol/L.
data: data/parent_metabolite.csv

compartments:
  parent: {flows: {metabolite: CL / V}}
  metabolite: {volume: VM, clearance: CLM}

parameters:
  CL: {lower: 0, unit: L/h}
  V: {lower: 0, unit: L}
  CLM: {lower: 0, unit: L/h}
  VM: {lower: 0, unit: L}
  SIGMA: {lower: 0}
  SIGMA_M: {lower: 0}

random_effects: [CL, V, CLM]

observations:
  parent: {when: DVID == 1, prediction: parent / V, error: lognormal(SIGMA)}
  metabolite: {when: DVID == 2, prediction: metabolite / VM, error: lognormal(SIGMA_M)}

priors:
  CL: lognormal(log(5), 1)
  V: lognormal(log(50), 1)
  CLM: lognormal(log(5), 1)
  VM: lognormal(log(50), 1)
  SIGMA: normal(0, 0.5)
  SIGMA_M: normal(0, 0.5)
