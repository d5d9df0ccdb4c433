"""What the benchmarks share: models, prompts, our cluster, the baselines and the statistics."""
