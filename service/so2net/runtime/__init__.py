"""onnxruntime sessions, on the CPU and on CUDA."""
