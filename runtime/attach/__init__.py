"""How does Kiln get into a model, a VAE or a ControlNet?"""
