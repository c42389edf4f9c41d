dataset = "shakespeare"
tokenizer = "char"
n_layer = 4
block_size = 256
batch_size = 12
