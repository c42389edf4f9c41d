# Tiny Shakespeare by characters, sized for a laptop GPU with 4 GB.
# These values were tuned on an H200 outside train.py; the file itself has not run on a GPU.
dataset = "shakespeare"
val_split = "end"  # as in nanoGPT
eval_overlap = False  # likewise
tokenizer = "char"

block_size = 256
n_layer = 4
n_head = 4
n_embd = 192
head_dim = 32
rope_theta = 2000
n_experts = 8
dropout = 0.1

max_iters = 1000
batch_size = 32
learning_rate = 0.008
adamw_learning_rate = 0.008
weight_decay = 0.5
momentum = 0.9
beta1 = 0.9
beta2 = 0.95
warmup_iters = 30
decay_fraction = 0.7
eval_interval = 250
log_interval = 25

per_optimizer = {"adamw": {"learning_rate": 0.004, "weight_decay": 1.0}}
