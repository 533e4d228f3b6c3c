"""The files of Intel Neural Compressor (INC), which vllm-gaudi reads through QUANT_CONFIG."""
