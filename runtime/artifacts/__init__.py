"""What is built, and is it trusted?"""
