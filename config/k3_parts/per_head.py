per_head_muon = True
