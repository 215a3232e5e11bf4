data { int N; int K; vector[N] u; vector[N] v; array[K] vector[K] alpha; }
parameters { simplex[K] theta1; simplex[K] theta2; positive_ordered[K] phi; positive_ordered[K] lambda; }
model {
  matrix[K, N] log_density = rep_matrix(log(phi) + log(lambda), N) - phi * u' - lambda * v';
  theta1 ~ dirichlet(alpha[1]);
  theta2 ~ dirichlet(alpha[2]);
  phi ~ normal([0, 3]', 1);
  lambda ~ normal([0, 3]', 1);
  target += hmm_marginal(log_density, append_row(theta1', theta2'), uniform_simplex(K));
}
