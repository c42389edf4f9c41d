# Tiny Shakespeare by characters: past the loss of nanoGPT's A100 run. See docs/speedrun.md.
model = "speedrun"
dataset = "shakespeare"
val_split = "end"  # as in nanoGPT
eval_overlap = False  # likewise
tokenizer = "char"

ngram_orders = (2, 3, 4, 5, 7)
ngram_rows = 400_000
ngram_dim = 0
copy_orders = (2, 3, 4, 6, 10)
block_size = 1024
attention_window = 64

n_layer = 1
n_head = 2
n_embd = 64
head_dim = 16
mlp_dim = 128
n_experts = 0
rope_theta = 100

max_iters = 489  # one pass
batch_size = 2
learning_rate = 0.012
adamw_learning_rate = 0.015
sparse_learning_rate = 0.05
weight_decay = 0.1
ns_steps = 4
decay_fraction = 0.7
eval_interval = 0
checkpoint_interval = 0
