situ = True
