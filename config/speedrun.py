# Any text of 1 MB or more, in half the time of the default run. See docs/speedrun.md.
#   python train.py config/speedrun.py --dataset=book.txt
model = "speedrun"
vocab_size = 1024

ngram_orders = (2, 3)
ngram_rows = 2**18
ngram_dim = 0
ngram_dropout = 8
copy_orders = (1, 2, 3, 5)
block_size = 1024
attention_window = 32

n_layer = 1
n_embd = 96
head_dim = 16
mlp_dim = 96
n_experts = 0
rope_theta = 100

max_iters = 280
batch_size = 2
learning_rate = 0.015
adamw_learning_rate = 0.02
sparse_learning_rate = 0.1
weight_decay = 0.03
ns_steps = 4
