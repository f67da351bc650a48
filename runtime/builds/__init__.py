"""Which build runs when, and what came of it?"""
