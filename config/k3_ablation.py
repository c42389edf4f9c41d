# K3 with every part off. Each file in k3_parts/ turns some on: docs/results.md has the command.
model = "k3"
delta_ratio = 0
attn_gate = False
nope = False
attn_res_layers = 0
expert_latent_fraction = 0.0
situ = False
quantile_balancing = False
per_head_muon = False

# The model and the rates of shakespeare_quick.py, which were tuned for K2, in a shorter run.
dataset = "shakespeare"
val_split = "end"  # as in nanoGPT
eval_overlap = False  # likewise
tokenizer = "char"

block_size = 64
n_layer = 2
n_head = 2
n_embd = 48
rope_dim = 16
kv_rank = 32
rope_theta = 30
mlp_dim = 48
n_experts = 4
experts_per_token = 2
expert_dim = 48

max_iters = 150
batch_size = 16
learning_rate = 0.03
adamw_learning_rate = 0.035
weight_decay = 0.06
momentum = 0.77
ns_coefficients = "polar_express"
beta1 = 0.85
beta2 = 0.88
warmup_iters = 8
decay_fraction = 0.55
eval_tokens = 4096
final_eval_tokens = 32768
