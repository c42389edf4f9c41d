# Tiny Shakespeare by characters: the loss of nanoGPT's CPU run, in a blink. See docs/speedrun.md.
model = "speedrun"
dataset = "shakespeare"
val_split = "end"  # as in nanoGPT
eval_overlap = False  # likewise
tokenizer = "char"

ngram_orders = (2, 3, 4)
ngram_rows = 2**16
ngram_dim = 0
copy_orders = (2, 4, 7)
block_size = 1024
attention_window = 16

n_layer = 1
n_head = 1
n_embd = 32
head_dim = 8
mlp_dim = 32
n_experts = 0
rope_theta = 30

max_iters = 17
batch_size = 2
learning_rate = 0.05
adamw_learning_rate = 0.07
sparse_learning_rate = 0.08
weight_decay = 0.03
momentum = 0.6
ns_steps = 3
beta1 = 0.6
beta2 = 0.88
warmup_iters = 1
decay_fraction = 0.5
eval_interval = 0
checkpoint_interval = 0
