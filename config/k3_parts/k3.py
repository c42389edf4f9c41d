delta_ratio = 3
attn_gate = True
nope = True
attn_res_layers = 1
expert_latent_fraction = 0.5
situ = True
quantile_balancing = True
per_head_muon = True
