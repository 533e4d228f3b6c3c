"""The backend `emulated`: Intel's own vllm-gaudi, on this CPU."""
