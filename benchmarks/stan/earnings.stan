data { int N; vector[N] earn; vector[N] height; vector[N] male; }
transformed data { vector[N] y = log(earn); }
parameters { vector[3] beta; real<lower=0> sigma; }
model { y ~ normal(beta[1] + beta[2] * height + beta[3] * male, sigma); }
