// tests/published/warfarin_pkpd.yaml, non-centered: closed-form PK, and one adaptive solve a subject
// for the response. That is relative to its baseline, which keeps it out of the solver's sensitivities.
functions {
  real concentration(real t, real c0, real ktr, real ka, real k) {
    return c0 * ktr * ka * (exp(-ktr * t) / ((ka - ktr) * (k - ktr))
                            + exp(-ka * t) / ((ktr - ka) * (k - ka))
                            + exp(-k * t) / ((ktr - k) * (ka - k)));
  }
  vector change(real t, vector x, real c0, real ktr, real ka, real k, real emax, real kout) {
    real c = concentration(t, c0, ktr, ka, k); // in units of EC50
    return [kout * (1 - emax * c / (1 + c) - x[1])]';
  }
}
data {
  int J;
  vector[J] dose; // one each, at time 0
  int M_pk;
  array[M_pk] int subject_pk;
  vector[M_pk] time_pk;
  vector[M_pk] dv_pk;
  int M;
  array[J] int first;
  array[J] int last;
  array[M] real time;
  vector[M] dv;
}
parameters {
  real<lower=0> KA, CL, V, EC50, KOUT, E0, A, B, S;
  real<lower=KA> KTR;
  real<lower=0, upper=1> EMAX;
  real<lower=0> omega_KTR, omega_KA, omega_CL, omega_V, omega_EMAX, omega_EC50, omega_KOUT, omega_E0;
  matrix[J, 8] z;
}
model {
  vector[J] ktr = KTR * exp(omega_KTR * z[ : , 1]);
  vector[J] ka = KA * exp(omega_KA * z[ : , 2]);
  vector[J] v = V * exp(omega_V * z[ : , 4]);
  vector[J] k = CL * exp(omega_CL * z[ : , 3]) ./ v;
  vector[J] emax = inv_logit(logit(EMAX) + omega_EMAX * z[ : , 5]);
  vector[J] ec50 = EC50 * exp(omega_EC50 * z[ : , 6]);
  vector[J] kout = KOUT * exp(omega_KOUT * z[ : , 7]);
  vector[J] e0 = E0 * exp(omega_E0 * z[ : , 8]);
  vector[J] c0 = dose ./ v;
  vector[M_pk] conc;
  vector[M] activity;
  for (m in 1 : M_pk) {
    int j = subject_pk[m];
    conc[m] = concentration(time_pk[m], c0[j], ktr[j], ka[j], k[j]);
  }
  for (j in 1 : J) {
    int later = first[j] + (time[first[j]] == 0);
    activity[first[j]] = e0[j];
    activity[later : last[j]] = e0[j] * to_vector(ode_rk45(change, [1]', 0, time[later : last[j]],
                                                           c0[j] / ec50[j], ktr[j], ka[j], k[j],
                                                           emax[j], kout[j])[ : , 1]);
  }
  [KTR, KA, EC50] ~ lognormal(0, 1);
  [CL, KOUT] ~ lognormal(log(0.1), 1);
  V ~ lognormal(log(10), 1);
  E0 ~ lognormal(log(100), 1);
  [A, B] ~ normal(0, 1);
  S ~ normal(0, 10);
  [omega_KTR, omega_KA, omega_CL, omega_V, omega_EMAX, omega_EC50, omega_KOUT, omega_E0] ~ normal(0, 1);
  to_vector(z) ~ std_normal();
  dv_pk ~ normal(conc, sqrt(square(A) + square(B * conc)));
  dv ~ normal(activity, S);
}
