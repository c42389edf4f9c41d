attn_gate = True
