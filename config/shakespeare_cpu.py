# Tiny Shakespeare by characters: the loss of nanoGPT's A100 run, in minutes on two CPU cores.
dataset = "shakespeare"
val_split = "end"  # as in nanoGPT
eval_overlap = False  # likewise
tokenizer = "char"

# Attention is the expensive part on a CPU, so it is narrow. More experts cost almost nothing.
block_size = 320
n_layer = 3
n_head = 2
n_embd = 80
head_dim = 24
rope_dim = 12
kv_rank = 56
rope_theta = 3300
mlp_dim = 112
n_experts = 20
experts_per_token = 2
expert_dim = 56
embed_std = 0.18
dropout = 0.0

max_iters = 1550
short_context_fraction = 0.4
short_context_factor = 5
batch_size = 10
learning_rate = 0.011
adamw_learning_rate = 0.011
weight_decay = 0.17
momentum = 0.85
ns_steps = 4
beta1 = 0.85
beta2 = 0.975
warmup_iters = 30
decay_fraction = 0.7
eval_interval = 400
checkpoint_interval = 400
log_interval = 25

per_optimizer = {"adamw": {"learning_rate": 0.004, "weight_decay": 0.1, "warmup_iters": 100}}
