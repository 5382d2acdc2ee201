name: time_to_event
description: >
  Time to a relapse, whose hazard falls with the concentration.
  DV is 1 at an event and 0 at the end of follow-up. Time in days, doses in mg.
data: data/time_to_event.csv

constants: {CL: 0.25, V: 5}

compartments:
  central: {volume: V, clearance: CL}

parameters:
  BASE: {lower: 0, unit: 1/day}
  PROTECTION: {unit: L/mg}

derived:
  untreated_median: log(2) / BASE

observations:
  relapse:
    hazard: BASE * exp(-PROTECTION * central / V)

priors:
  BASE: lognormal(log(0.01), 1)
  PROTECTION: normal(0, 0.2)
