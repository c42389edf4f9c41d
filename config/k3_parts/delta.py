delta_ratio = 3
