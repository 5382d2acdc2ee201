// examples/friberg.yaml, non-centered: closed-form PK, and one adaptive solve a subject for the cells.
// The cells are relative to their baseline, which keeps it out of the solver's sensitivities.
functions {
  vector change(real t, vector x, real effect0, real k, real ktr, real gamma) {
    return ktr * [x[1] * ((1 - effect0 * exp(-k * t)) * x[5] ^ (-gamma) - 1), x[1] - x[2],
                  x[2] - x[3], x[3] - x[4], x[4] - x[5]]';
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
  real<lower=0> CL, V, BASE, MTT, SLOPE, GAMMA, SIGMA, SIGMA_N, omega_CL, omega_BASE, omega_SLOPE;
  matrix[J, 3] z;
}
model {
  vector[J] k = CL / V * exp(omega_CL * z[ : , 1]);
  vector[M] cells;
  for (j in 1 : J) {
    real base = BASE * exp(omega_BASE * z[j, 2]);
    real effect0 = SLOPE * exp(omega_SLOPE * z[j, 3]) * dose[j] / V;
    int later = first[j] + (time[first[j]] == 0);
    cells[first[j]] = base;
    cells[later : last[j]] = base * to_vector(ode_rk45(change, ones_vector(5), 0, time[later : last[j]],
                                                       effect0, k[j], 4 / MTT, GAMMA)[ : , 5]);
  }
  CL ~ lognormal(log(5), 1);
  V ~ lognormal(log(50), 1);
  BASE ~ lognormal(log(5), 0.5);
  MTT ~ lognormal(log(125), 0.3);
  SLOPE ~ lognormal(0, 1);
  GAMMA ~ lognormal(log(0.17), 0.3);
  [SIGMA, SIGMA_N] ~ normal(0, 0.5);
  [omega_CL, omega_BASE, omega_SLOPE] ~ normal(0, 1);
  to_vector(z) ~ std_normal();
  log(dv_pk) ~ normal(log(dose[subject_pk] / V) - k[subject_pk] .* time_pk, SIGMA);
  log(dv) ~ normal(log(cells), SIGMA_N);
}
