dataset = "shakespeare"
tokenizer = "char"
n_layer = 6
n_embd = 256
n_head = 4
block_size = 256
batch_size = 32
