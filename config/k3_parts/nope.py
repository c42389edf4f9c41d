nope = True
