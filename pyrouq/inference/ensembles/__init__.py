"""Methods whose draws are trained nets: ensembles, Monte Carlo dropout and SWAG."""
