"""What `scripts/gpu_check.py` adds to the benchmark's runner: a plan, a deadline, and a verdict on each figure."""
