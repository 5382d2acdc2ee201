// examples/somatrogon.yaml, non-centered, as a careful user would write it: record by record, in closed form.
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
  array[N] real time;
  array[N] real amt;
  array[N] int evid;
  array[N] int cmt;
  vector[N] wt;
  vector[N] ada;
  array[J] int first;
  array[J] int last;
  array[M] int obs;
  vector[M] dv;
}
transformed data {
  vector[N] lw = log(wt / 15);
}
parameters {
  real<lower=0> CL;
  real<lower=0> Q;
  real<lower=0> VC;
  real<lower=0> VP;
  real<lower=0.5
             * (CL / VC + Q / VC + Q / VP + sqrt(square(CL / VC + Q / VC + Q / VP) - 4 * CL / VC * Q / VP))> KA;
  real<lower=0> LAG;
  real<lower=0> WT_CL;
  real<lower=0> WT_V;
  real<lower=-1> ADA_CL;
  real<lower=0> SIGMA;
  cov_matrix[4] Omega;
  matrix[4, J] z;
}
model {
  matrix[4, J] eta = cholesky_decompose(Omega) * z;
  vector[N] conc;
  for (j in 1 : J) {
    vector[3] x = zeros_vector(3);
    real now = time[first[j]];
    real ka = KA * exp(eta[3, j]);
    real vc;
    real k12;
    real k21;
    real a;
    real b;
    int due = first[j]; // next record whose lagged dose has not arrived
    for (r in first[j] : last[j]) {
      if (r == first[j] || wt[r] != wt[r - 1] || ada[r] != ada[r - 1]) {
        real fc = exp(WT_CL * lw[r]);
        real fv = exp(WT_V * lw[r]);
        vc = VC * fv * exp(eta[2, j]);
        real k10 = CL * fc * (1 + ADA_CL * ada[r]) * exp(eta[1, j] + eta[4, j] * ada[r]) / vc;
        k12 = Q * fc / vc;
        k21 = Q * fc / (VP * fv);
        a = 0.5 * (k10 + k12 + k21 + sqrt(square(k10 + k12 + k21) - 4 * k10 * k21));
        b = k10 * k21 / a;
      }
      while (due < r && (evid[due] != 1 || time[due] + LAG <= time[r])) {
        if (evid[due] == 1) {
          x = advance(x, time[due] + LAG - now, ka, k12, k21, a, b);
          x[1] += amt[due];
          now = time[due] + LAG;
        }
        due += 1;
      }
      x = advance(x, time[r] - now, ka, k12, k21, a, b);
      now = time[r];
      if (evid[r] == 0) 
        conc[r] = 1000 * x[2] / vc;
    }
  }
  CL ~ normal(0.472, 2);
  Q ~ normal(0.0135, 0.1);
  VC ~ normal(10.9, 3);
  VP ~ normal(2.37, 3);
  KA ~ normal(0.313, 1);
  LAG ~ normal(0.353, 1);
  WT_CL ~ normal(1.26, 3);
  WT_V ~ normal(1.74, 3);
  ADA_CL ~ normal(-0.258, 3);
  SIGMA ~ normal(0.55, 1);
  Omega ~ wishart(5, diag_matrix(rep_vector(0.1, 4)));
  to_vector(z) ~ std_normal();
  log(dv) ~ normal(log(conc[obs]), SIGMA);
}

