# What `python compare.py` uses when it is given no config: offline, minutes on two CPU cores.
dataset = "python"
tokenizer = "byte"

max_iters = 200
batch_size = 16
warmup_iters = 20
eval_tokens = 16384

adamw_learning_rate = 0.03  # the same for all, so that the arms differ in the hidden matrices alone

# Only where each search starts.
learning_rate = 0.028
per_optimizer = {
    "adamw": {"learning_rate": 0.005},
    "lion": {"learning_rate": 0.002, "adamw_learning_rate": 0},
}
