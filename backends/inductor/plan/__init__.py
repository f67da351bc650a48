"""Launch plans: what a wrapper does at one set of sizes, with all but the addresses worked out beforehand."""
