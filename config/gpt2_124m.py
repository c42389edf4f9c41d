# GPT-2's depth, width, context and vocabulary: 124M parameters active for a token, 163M in all.
# It wants a few billion tokens of your own. The rates are a starting point, and are not tuned.
#   torchrun --nproc_per_node=8 train.py config/gpt2_124m.py --dataset=FOLDER
tokenizer = "gpt2"

n_layer = 12
n_head = 12
n_embd = 768
block_size = 1024
head_dim = 64
rope_dim = 32
kv_rank = 384
n_dense_layers = 1
mlp_dim = 1792
n_experts = 8
experts_per_token = 2
expert_dim = 256

batch_size = 16
gradient_accumulation_steps = 32  # 524,288 tokens a step, on any number of GPUs
max_iters = 5000
warmup_iters = 200

learning_rate = 0.002
momentum = 0.95
weight_decay = 0.1
dropout = 0.0
balance_rate = 0.001
per_optimizer = {"adamw": {"learning_rate": 0.0006}}

eval_interval = 250
eval_tokens = 1048576
checkpoint_interval = 250
zero_stage = 1
