# Tiny Shakespeare by characters: the loss of nanoGPT's CPU run, in seconds on two cores.
dataset = "shakespeare"
val_split = "end"  # as in nanoGPT
eval_overlap = False  # likewise
tokenizer = "char"

# Most matrices are 48 x 48, so Muon takes them in one batch.
block_size = 64
n_layer = 2
n_head = 2
n_embd = 48
rope_dim = 16
kv_rank = 32
rope_theta = 30
mlp_dim = 48
n_experts = 4
experts_per_token = 2
expert_dim = 48

max_iters = 215
short_context_fraction = 0.35
batch_size = 28
learning_rate = 0.03
adamw_learning_rate = 0.035
weight_decay = 0.06
momentum = 0.77
ns_coefficients = "polar_express"
beta1 = 0.85
beta2 = 0.88
warmup_iters = 8
decay_fraction = 0.55
eval_interval = 0
checkpoint_interval = 0

per_optimizer = {
    "adamw": {"learning_rate": 0.009, "weight_decay": 0.045, "beta1": 0.7, "warmup_iters": 15},
    "soap": {"learning_rate": 0.015},
    "lion": {"learning_rate": 0.003, "adamw_learning_rate": 0},
}
