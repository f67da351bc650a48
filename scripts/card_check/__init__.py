"""The parts of `gpu_check.py`. docs/gpu-check.md describes what they measure, and in which order."""
