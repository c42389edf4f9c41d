quantile_balancing = True
