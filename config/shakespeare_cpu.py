# Tiny Shakespeare by characters: the loss of nanoGPT's A100 run, in minutes on two CPU cores.
dataset = "shakespeare"
tokenizer = "char"

# Attention is the dear part on a CPU, so heads are narrow. Idle experts cost almost nothing.
block_size = 256
n_layer = 3
n_head = 3
n_embd = 80
head_dim = 16
rope_dim = 8
kv_rank = 56
rope_theta = 2000
mlp_dim = 112
n_experts = 16
experts_per_token = 2
expert_dim = 56

max_iters = 1400
batch_size = 12
learning_rate = 0.012
weight_decay = 0.15
momentum = 0.87
ns_steps = 4
warmup_iters = 30
decay_fraction = 0.7
eval_interval = 350
log_interval = 25
