expert_latent_fraction = 0.5
