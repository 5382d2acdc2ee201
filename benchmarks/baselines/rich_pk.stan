// examples/rich_pk.yaml, non-centered, as a careful user would write it: record by record, in closed form.
functions {
  // Amounts (depot, central, peripheral) after dt, in closed form.
  vector advance(vector x, real dt, real ka, real k12, real k21, real a, real b) {
    real shared = x[1] * ka / ((a - ka) * (b - ka));
    real ck = shared * (k21 - ka);
    real pk = shared * k12;
    real c = x[2] - ck;
    real ca = (c * (a - k21) - k21 * (x[3] - pk)) / (a - b);
    real ek = exp(-ka * dt);
    real fast = ca * exp(-a * dt);
    real slow = (c - ca) * exp(-b * dt);
    return [x[1] * ek, ck * ek + fast + slow, pk * ek + k12 * (fast / (k21 - a) + slow / (k21 - b))]';
  }
}
data {
  int N;
  int J;
  int M;
  int B;
  array[N] real time;
  array[N] real amt;
  array[J] int first;
  array[J] int last;
  vector[J] log_wt;
  matrix[J, 3] log_covariates;
  array[M] int obs;
  vector[M] dv;
  array[B] int censored;
}
parameters {
  real<lower=0> CL, Q, VC, VP;
  real<lower=0.5
             * (CL / VC + Q / VC + Q / VP + sqrt(square(CL / VC + Q / VC + Q / VP) - 4 * CL / VC * Q / VP))> KA;
  vector[3] beta;
  real<lower=0> SIGMA;
  vector<lower=0>[5] omega;
  cholesky_factor_corr[5] L;
  matrix[5, J] z;
}
model {
  matrix[5, J] eta = diag_pre_multiply(omega, L) * z;
  vector[N] conc;
  for (j in 1 : J) {
    real vc = VC * exp(log_wt[j] + eta[3, j]);
    real q = Q * exp(0.75 * log_wt[j] + eta[2, j]);
    real k10 = CL * exp(0.75 * log_wt[j] + log_covariates[j] * beta + eta[1, j]) / vc;
    real k12 = q / vc;
    real k21 = q / (VP * exp(log_wt[j] + eta[4, j]));
    real ka = KA * exp(eta[5, j]);
    real a = 0.5 * (k10 + k12 + k21 + sqrt(square(k10 + k12 + k21) - 4 * k10 * k21));
    real b = k10 * k21 / a;
    vector[3] x = zeros_vector(3);
    for (r in first[j] : last[j]) {
      if (r > first[j]) 
        x = advance(x, time[r] - time[r - 1], ka, k12, k21, a, b);
      x[1] += amt[r];
      conc[r] = 1000 * x[2] / vc;
    }
  }
  CL ~ normal(0, 10);
  Q ~ normal(0, 10);
  VC ~ normal(0, 50);
  VP ~ normal(0, 100);
  KA ~ normal(0, 3);
  beta ~ normal(0, 2);
  SIGMA ~ normal(0, 0.5);
  omega ~ normal(0, 0.5);
  L ~ lkj_corr_cholesky(2);
  to_vector(z) ~ std_normal();
  log(dv) ~ normal(log(conc[obs]), SIGMA);
  target += normal_lcdf(log(10) | log(conc[censored]), SIGMA);
}

