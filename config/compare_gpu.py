# A comparison sized for a laptop GPU with 4 GB. It needs no download. It has not run on a GPU.
dataset = "python"
tokenizer = "byte"

n_layer = 4
n_head = 4
n_embd = 256
block_size = 256

max_iters = 500  # about one pass over the text, so that the losses are not about overfitting
batch_size = 32
warmup_iters = 50
eval_tokens = 65536
checkpoint_interval = 0

adamw_learning_rate = 0.008  # the same for all: the arms differ in the hidden matrices alone

# Only where each search starts.
learning_rate = 0.008
per_optimizer = {
    "adamw": {"learning_rate": 0.003},
    "soap": {"learning_rate": 0.004},
    "lion": {"learning_rate": 0.0005, "adamw_learning_rate": 0},
}
