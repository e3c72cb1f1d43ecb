"""dynchain beside PyTorch. See docs/performance.md."""
