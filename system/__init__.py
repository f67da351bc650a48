"""Plumbing that shapes no artifact, and so is in no key."""
