"""The run folder: its options, plan, checkpoints, metrics, model card and report."""
