name: refused_data
data:
  file: data.csv
compartments:
  central: {volume: V, clearance: CL * exp(0.002 * CRCL)}
constants:
  V: 50
parameters:
  CL: {lower: 0, unit: L/h}
  SIGMA: {lower: 0}
observations:
  concentration: {prediction: central / V, error: lognormal(SIGMA)}
priors:
  CL: lognormal(1.5, 0.5)
  SIGMA: lognormal(-2, 0.5)
