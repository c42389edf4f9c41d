attn_res_layers = 1
