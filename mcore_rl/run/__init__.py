"""What a run owns: its inputs, folder, progress, saves, metrics, signals and report."""
