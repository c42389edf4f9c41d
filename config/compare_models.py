# K2 against GPT-2 on tiny Shakespeare, for compare.py --models=gpt2,k2. See docs/results.md.
dataset = "shakespeare"
val_split = "end"  # as in nanoGPT
tokenizer = "char"

# Both models get the same depth, width, heads and context. None of it was tuned for either.
n_layer = 2
n_head = 2
n_embd = 64
block_size = 64

# K2 alone has these. They bring its active parameters to within 3% of GPT-2's.
mlp_dim = 192
expert_dim = 64

max_iters = 200
batch_size = 16
warmup_iters = 20
checkpoint_interval = 0

# Only where each search starts.
learning_rate = 0.02
adamw_learning_rate = 0.01
