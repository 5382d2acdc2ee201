name: transit
data:
  file: data.csv
compartments:
  depot: {flows: {central: KA}, transit: {count: 2, mean_time: MTT}}
  central: {volume: V, clearance: CL}
constants:
  KA: 2
  V: 50
  CL: 5
parameters:
  MTT: {lower: 0, unit: h}
  SIGMA: {lower: 0}
observations:
  concentration: {prediction: central / V, error: lognormal(SIGMA)}
priors:
  MTT: lognormal(1, 0.5)
  SIGMA: lognormal(-2, 0.5)
