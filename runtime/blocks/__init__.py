"""What is this module, this call, these weights?"""
