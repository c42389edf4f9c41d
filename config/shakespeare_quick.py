# Tiny Shakespeare by characters, in about ten seconds on two CPU cores.
dataset = "shakespeare"
tokenizer = "char"

n_layer = 2
n_head = 2
n_embd = 64

max_iters = 200
batch_size = 24
learning_rate = 0.03
eval_interval = 0
checkpoint_interval = 0
