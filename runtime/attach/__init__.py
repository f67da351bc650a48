"""How does Kiln get into a model?"""
