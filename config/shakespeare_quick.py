# Tiny Shakespeare by characters: the loss of nanoGPT's CPU run, in about ten seconds on two cores.
dataset = "shakespeare"
tokenizer = "char"

block_size = 48
n_layer = 2
n_head = 2
n_embd = 48
head_dim = 20
rope_dim = 16
kv_rank = 32
rope_theta = 30
mlp_dim = 56
n_experts = 4
experts_per_token = 1
expert_dim = 64

max_iters = 250
batch_size = 38
learning_rate = 0.03
adamw_learning_rate = 0.045
weight_decay = 0.05
momentum = 0.8
beta1 = 0.85
beta2 = 0.9
warmup_iters = 10
eval_interval = 0
checkpoint_interval = 0
