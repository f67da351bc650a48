"""Run this call, check it, count it."""
