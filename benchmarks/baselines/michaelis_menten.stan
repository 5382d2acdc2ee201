// examples/michaelis_menten.yaml, non-centered: the depot in closed form, and one adaptive solve a subject.
functions {
  vector change(real t, vector c, real input, real ka, real vmax, real km) {
    return [input * exp(-ka * t) - vmax * c[1] / (km + c[1])]';
  }
}
data {
  int J;
  int M;
  vector[J] dose; // one each, at time 0
  array[J] int first;
  array[J] int last;
  array[M] real time;
  vector[M] dv;
}
parameters {
  real<lower=0> VMAX, KM, V, KA, SIGMA, omega_VMAX, omega_V;
  matrix[J, 2] z;
}
model {
  vector[M] conc;
  for (j in 1 : J) {
    real v = V * exp(omega_V * z[j, 2]);
    real vmax = VMAX * exp(omega_VMAX * z[j, 1]) / v;
    conc[first[j] : last[j]] = to_vector(ode_rk45(change, [0]', 0, time[first[j] : last[j]],
                                                  dose[j] * KA / v, KA, vmax, KM)[ : , 1]);
  }
  VMAX ~ lognormal(log(20), 1);
  KM ~ lognormal(log(5), 1);
  V ~ lognormal(log(50), 1);
  KA ~ lognormal(0, 1);
  SIGMA ~ normal(0, 0.5);
  [omega_VMAX, omega_V] ~ normal(0, 1);
  to_vector(z) ~ std_normal();
  log(dv) ~ normal(log(conc), SIGMA);
}
