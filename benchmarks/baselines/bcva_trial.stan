// examples/bcva_trial.yaml, non-centered: closed-form PK and Stan's adaptive solver from visit to visit.
functions {
  vector turnover(real t, vector R, real k_in, real k_out, real emax0, real ec50, real c0, real t0) {
    real c = c0 * exp(-0.077 * (t - t0));
    return k_in - k_out * (R - emax0 * (0.4 + 0.6 * exp(-0.5 * t / 30)) * c / (c + ec50));
  }
}
data {
  int J;
  int S;
  array[S] vector[J] T; // visit times
  array[S] vector[J] C; // concentration just after each visit
  vector[J * S] y; // visit-major
}
parameters {
  real<lower=0> k_in, k_out, emax0, sigma;
  real lec50, R0;
  vector<lower=0>[3] omega;
  array[3] vector[J] z;
}
model {
  vector[J * S] R;
  real ec50 = exp(lec50);
  for (j in 1 : J) {
    vector[1] r = [R0 + omega[1] * z[1, j]]';
    real k_in_j = k_in * exp(omega[2] * z[2, j]);
    real emax0_j = emax0 * exp(omega[3] * z[3, j]);
    R[j] = r[1];
    for (s in 2 : S) {
      r = ode_rk45(turnover, r, T[s - 1, j], {T[s, j]}, k_in_j, k_out, emax0_j, ec50, C[
                   s - 1, j], T[s - 1, j])[1];
      R[(s - 1) * J + j] = r[1];
    }
  }
  k_in ~ normal(0, 0.02);
  k_out ~ normal(0.04, 0.01);
  emax0 ~ normal(0.8, 0.3);
  lec50 ~ normal(log(6), 0.5);
  sigma ~ normal(0, 5);
  R0 ~ normal(0, 1);
  omega ~ normal(0, 1);
  for (k in 1 : 3) 
    z[k] ~ std_normal();
  y ~ normal(100 * inv_logit(R), sigma);
}

