"""jaxloop beside transformers and the hardware's limit: `python -m benchmarks`."""
