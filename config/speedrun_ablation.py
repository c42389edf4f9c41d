# A smaller speedrun.py, for compare.py: docs/results.md has the command. Each file in
# speedrun_parts/ takes something away, and has the steps that then take about the same time.
model = "speedrun"
dataset = "shakespeare"
val_split = "end"  # as in nanoGPT
eval_overlap = False  # likewise
vocab_size = 1024

ngram_orders = (2, 3)
ngram_rows = 2**17
ngram_dim = 0
ngram_dropout = 5
copy_orders = (1, 2, 3, 5)
block_size = 768
attention_window = 32

n_layer = 1
n_embd = 32
mlp_dim = 64
n_experts = 0
rope_theta = 100

max_iters = 350
batch_size = 2
learning_rate = 0.02
adamw_learning_rate = 0.03
sparse_learning_rate = 0.1
weight_decay = 0.03
ns_steps = 4
checkpoint_interval = 0
