name: pbpk
description: >
  A whole-body physiologically based model with 14 perfusion-limited compartments.
  Time in h, doses in mg, concentrations in mg/L. The physiology is that of a 70 kg adult, rounded.
data: data/pbpk.csv

constants:
  # Blood flows in L/h. The liver's is that of the hepatic artery.
  Q_TOTAL: 340
  Q_ADIPOSE: 17
  Q_BONE: 17
  Q_BRAIN: 41
  Q_GUT: 54
  Q_HEART: 14
  Q_KIDNEY: 65
  Q_LIVER: 22
  Q_MUSCLE: 58
  Q_SKIN: 17
  Q_SPLEEN: 10
  Q_REST: 25

compartments:
  venous: {flows: {lung: Q_TOTAL / 3.4}}
  lung: {flows: {arterial: Q_TOTAL / (0.5 * KP)}}
  arterial:
    flows:
      adipose: Q_ADIPOSE / 1.7
      bone: Q_BONE / 1.7
      brain: Q_BRAIN / 1.7
      gut: Q_GUT / 1.7
      heart: Q_HEART / 1.7
      kidney: Q_KIDNEY / 1.7
      liver: Q_LIVER / 1.7
      muscle: Q_MUSCLE / 1.7
      skin: Q_SKIN / 1.7
      spleen: Q_SPLEEN / 1.7
      rest: Q_REST / 1.7
  # Each tissue empties at its blood flow / (its volume in L x its partition coefficient).
  adipose: {flows: {venous: Q_ADIPOSE / (15 * KP_ADIPOSE)}}
  bone: {flows: {venous: Q_BONE / (10 * KP)}}
  brain: {flows: {venous: Q_BRAIN / (1.4 * KP)}}
  heart: {flows: {venous: Q_HEART / (0.3 * KP)}}
  kidney: {flows: {venous: Q_KIDNEY / (0.3 * KP)}}
  muscle: {flows: {venous: Q_MUSCLE / (29 * KP)}}
  skin: {flows: {venous: Q_SKIN / (3.3 * KP)}}
  rest: {flows: {venous: Q_REST / (2 * KP)}}
  gut: {flows: {liver: Q_GUT / (1.2 * KP)}}
  spleen: {flows: {liver: Q_SPLEEN / (0.2 * KP)}}
  liver:
    volume: 1.8 * KP
    clearance: CLINT
    flows: {venous: (Q_LIVER + Q_GUT + Q_SPLEEN) / (1.8 * KP)}

parameters:
  CLINT: {lower: 0, unit: L/h, description: intrinsic hepatic clearance}
  KP: {lower: 0, description: partition coefficient of the lean tissues}
  KP_ADIPOSE: {lower: 0}
  SIGMA: {lower: 0}

random_effects: [CLINT, KP]

observations:
  concentration: {prediction: venous / 3.4, error: lognormal(SIGMA)}

priors:
  CLINT: lognormal(log(30), 1)
  KP: lognormal(log(2), 1)
  KP_ADIPOSE: lognormal(log(8), 1)
  SIGMA: normal(0, 0.5)
