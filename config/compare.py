# What `python compare.py` uses when it is given no config: offline, a minute on two CPU cores.
dataset = "python"
tokenizer = "byte"

n_layer = 2
n_head = 2
n_embd = 64
block_size = 32  # with a longer context, so short a run varies more from seed to seed
dropout = 0.0

max_iters = 120
batch_size = 24
schedule = "wsd"
warmup_iters = 20
decay_fraction = 0.6
eval_tokens = 16384
final_eval_tokens = 16384

# The same for all, so that the arms differ in their rule for the hidden matrices alone.
adamw_learning_rate = 0.03
weight_decay = 0.03
beta1 = 0.85
beta2 = 0.95

momentum = 0.85

# Only where each search starts.
learning_rate = 0.028
per_optimizer = {
    "adamw": {"learning_rate": 0.005},
    "lion": {"learning_rate": 0.002, "adamw_learning_rate": 0},
}
