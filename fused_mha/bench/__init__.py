"""Times `fused_mha` beside every installed peer. Run `python -m fused_mha.bench --help`."""
