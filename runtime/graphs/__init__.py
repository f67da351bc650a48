"""Where the host is the bottleneck, how is a step or a call done again without its Python?"""
