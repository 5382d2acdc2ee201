# The population values that each data set was simulated from.
iv_one: {CL: 4, V: 35, SIGMA: 0.15, omega_CL: 0.3, omega_V: 0.25}
iv_two: {CL: 4, VC: 15, Q: 7, VP: 40, SIGMA: 0.12, omega_CL: 0.3, omega_VC: 0.3, cor_CL_VC: 0.5}
iv_three: {CL: 4, VC: 8, Q2: 14, V2: 16, Q3: 2.5, V3: 80, SIGMA: 0.1, omega_CL: 0.3, omega_VC: 0.25}
oral_one: &adults
  {CL: 4, V: 60, KA: 1.3, SIGMA: 0.15, omega_CL: 0.3, omega_V: 0.25, omega_KA: 0.4}
borrowing: *adults
oral_two:
  {CL: 7, VC: 40, Q: 4, VP: 70, KA: 1.6, SIGMA: 0.15, omega_CL: 0.3, omega_VC: 0.25, omega_KA: 0.4}
oral_three:
  {CL: 4, VC: 8, Q2: 14, V2: 16, Q3: 2.5, V3: 80, KA: 0.8, F: 0.7, SIGMA: 0.1,
   omega_CL: 0.3, omega_VC: 0.25}
zero_order: {CL: 4, V: 35, D: 2.6, SIGMA: 0.15, omega_CL: 0.3, omega_V: 0.25, omega_D: 0.3}
transit:
  {CL: 4, V: 35, KA: 0.7, MTT: 1.4, SIGMA: 0.15, omega_CL: 0.3, omega_V: 0.25, omega_MTT: 0.3}
savic:
  {CL: 4, V: 35, KA: 1.1, MTT: 1.6, NTR: 5.4, SIGMA_ADD: 0.02, SIGMA_PROP: 0.1,
   omega_CL: 0.3, omega_V: 0.25, omega_MTT: 0.3}
michaelis_menten: {VMAX: 15, KM: 3, V: 40, KA: 1.2, SIGMA: 0.12, omega_VMAX: 0.25, omega_V: 0.2}
parent_metabolite:
  {CL: 7, V: 35, CLM: 3, VM: 40, SIGMA: 0.12, SIGMA_M: 0.18,
   omega_CL: 0.3, omega_V: 0.25, omega_CLM: 0.3}
effect_compartment:
  {CL: 7, V: 35, KE0: 0.6, EMAX: 85, EC50: 1.5, SIGMA: 0.12, SIGMA_E: 4,
   omega_CL: 0.3, omega_V: 0.25, omega_EC50: 0.35}
inhibit_production: &inhibited
  {CL: 4, V: 35, BASE: 80, KOUT: 0.15, IMAX: 0.8, IC50: 0.7, SIGMA: 0.12, SIGMA_R: 0.08,
   omega_CL: 0.3, omega_V: 0.25, omega_BASE: 0.2}
inhibit_loss: *inhibited
stimulate_production: &stimulated
  {CL: 4, V: 35, BASE: 80, KOUT: 0.15, SMAX: 2, SC50: 1.4, SIGMA: 0.12, SIGMA_R: 0.08,
   omega_CL: 0.3, omega_V: 0.25, omega_BASE: 0.2}
stimulate_loss: *stimulated
target_mediated:
  {CL: 0.25, V: 3.5, BASE: 4, KSS: 7, KDEG: 0.4, KINT: 0.08, SIGMA: 0.12, SIGMA_T: 0.15,
   omega_CL: 0.3, omega_V: 0.2, omega_BASE: 0.3}
binding_kinetics:
  {CL: 0.25, VC: 3.5, Q: 0.6, VP: 2.5, BASE: 2, KD: 0.3, KDEG: 1.2, KINT: 0.25, SIGMA: 0.15,
   SIGMA_T: 0.15, omega_CL: 0.3, omega_VC: 0.2, omega_BASE: 0.3}
stiff_tmdd:
  {CL: 0.0012, V1: 1.6, Q: 0.004, V2: 38, KSS: 12, KINT: 0.35, KSYN: 1, KDEG: 8, SIGMA: 0.6,
   omega_CL: 0.5, omega_V1: 0.4, omega_KSS: 0.4}
pbpk: {CLINT: 40, KP: 1.5, KP_ADIPOSE: 10, SIGMA: 0.15, omega_CLINT: 0.3, omega_KP: 0.25}
friberg:
  {CL: 4, V: 40, BASE: 5.5, MTT: 110, SLOPE: 1.4, GAMMA: 0.16, SIGMA: 0.12, SIGMA_N: 0.15,
   omega_CL: 0.25, omega_BASE: 0.25, omega_SLOPE: 0.3}
count: {BASE: 14, IMAX: 0.75, ID50: 35, SHAPE: 8, omega_BASE: 0.5}
ordinal: {BASE: 3.5, RELIEF: 0.8, GAP2: 1.5, GAP3: 2, omega_BASE: 1}
time_to_event: {BASE: 0.02, PROTECTION: 0.06}
truncated:
  {CL: 4, V: 35, GENOTYPE_CL_poor: -0.6, GENOTYPE_CL_rapid: 0.4, SIGMA: 0.15,
   omega_CL: 0.25, omega_V: 0.2}
circadian:
  {MESOR: 2, AMPLITUDE: 0.5, PEAK: 8, SLEEP: 0.3, SIGMA: 0.2, POWER: 0.4, omega_MESOR: 0.25}
mixture:
  {CL: 6, V: 45, KA: 1.3, SLOW_RATIO: 0.3, P_SLOW: 0.3, SIGMA: 0.15, omega_CL: 0.25, omega_V: 0.2}
pooled_studies: {CL: 4, V: 35, SIGMA: 0.15, omega_CL: 0.25, omega_V: 0.2, omega_CL_STUDY: 0.3}
rich_pk:
  {CL: 3.5, Q: 4, VC: 60, VP: 70, KA: 1.5, EGFR_CL: 0.5, AGE_CL: 0, ALB_CL: 0.4, SIGMA: 0.2,
   omega_CL: 0.35, omega_Q: 0.2, omega_VC: 0.3, omega_VP: 0.2, omega_KA: 0.45,
   cor_CL_VC: 0.6, cor_CL_KA: 0.5, cor_VC_KA: 0.4}
somatrogon:
  {CL: 0.478, Q: 0.065, VC: 6.805, VP: 2.303, KA: 0.178, LAG: 1.116, WT_CL: 1.258, WT_V: 1.341,
   ADA_CL: -0.111, SIGMA: 0.691, var_CL: 0.058, var_VC: 0.352, var_KA: 0.307, var_ADA: 0.096,
   cov_CL_VC: 0.106, cov_CL_KA: -0.024, cov_CL_ADA: 0.005, cov_VC_KA: 0.006, cov_VC_ADA: -0.007,
   cov_KA_ADA: 0}
bcva_patient: {k_in: 0.05, k_out: 0.04, emax0: 0.9, lec50: 1.9459, R0: 0.2, sigma: 1.5}
bcva_trial:
  {k_in: 0.002, k_out: 0.02, emax0: 0.8, lec50: 1.7918, R0: 0.2, sigma: 4,
   omega_R0: 0.5, omega_k_in: 0.3, omega_emax0: 0.4}
bcva_aggregate:
  {k_in: 0.002, k_out: 0.02, emax0: 0.8, lec50: 1.7918, R0: 0.2, sigma: 4, DELTA: -0.3,
   omega_R0: 0.5, omega_emax0: 0.4}
