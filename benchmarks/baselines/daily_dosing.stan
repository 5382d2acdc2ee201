// examples/oral_one.yaml, non-centered: record by record in closed form, with ADDL doses written out.
// The exponentials are reused for as long as the interval between records stays the same.
data {
  int N;
  int J;
  int M;
  array[N] real time;
  array[N] real amt;
  array[J] int first;
  array[J] int last;
  vector[J] wt;
  array[M] int obs;
  vector[M] dv;
}
parameters {
  real<lower=0> CL, V, SIGMA, omega_CL, omega_V, omega_KA;
  real<lower=CL / V> KA;
  matrix[J, 3] z;
}
model {
  vector[N] conc;
  for (j in 1 : J) {
    real v = V * wt[j] / 70 * exp(omega_V * z[j, 2]);
    real k = CL * (wt[j] / 70) ^ 0.75 * exp(omega_CL * z[j, 1]) / v;
    real ka = KA * exp(omega_KA * z[j, 3]);
    real depot = amt[first[j]];
    real central = 0;
    real depot_left;
    real central_left;
    real absorbed;
    for (r in first[j] + 1 : last[j]) {
      if (r == first[j] + 1 || time[r] - time[r - 1] != time[r - 1] - time[r - 2]) {
        depot_left = exp(-ka * (time[r] - time[r - 1]));
        central_left = exp(-k * (time[r] - time[r - 1]));
        absorbed = ka / (ka - k) * (central_left - depot_left);
      }
      central = central * central_left + depot * absorbed;
      depot = depot * depot_left + amt[r];
      if (amt[r] == 0)
        conc[r] = central / v;
    }
  }
  CL ~ lognormal(log(5), 1);
  V ~ lognormal(log(50), 1);
  KA ~ lognormal(0, 1);
  SIGMA ~ normal(0, 0.5);
  [omega_CL, omega_V, omega_KA] ~ normal(0, 1);
  to_vector(z) ~ std_normal();
  log(dv) ~ normal(log(conc[obs]), SIGMA);
}
