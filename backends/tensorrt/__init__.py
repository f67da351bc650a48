"""TensorRT: torch-tensorrt builds one engine for each graph, and TensorRT's own runtime runs it."""
