# Tiny Shakespeare by characters with K3, in seconds on two CPU cores: see docs/k3.md.
model = "k3"
dataset = "shakespeare"
val_split = "end"  # as in nanoGPT
eval_overlap = False  # likewise
tokenizer = "char"

# One delta layer, then one of latent attention.
block_size = 64
n_layer = 2
n_head = 2
n_embd = 48
rope_dim = 16
kv_rank = 32
mlp_dim = 96
n_experts = 4
experts_per_token = 2
expert_dim = 48
expert_latent_fraction = 1.0

max_iters = 270
batch_size = 28
learning_rate = 0.025
adamw_learning_rate = 0.035
weight_decay = 0.1
momentum = 0.77
ns_coefficients = "polar_express"
beta1 = 0.85
beta2 = 0.88
warmup_iters = 8
decay_fraction = 0.55
eval_interval = 0
checkpoint_interval = 0
