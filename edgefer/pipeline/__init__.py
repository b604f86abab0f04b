"""The capture, analysis and output loop. The entry point is `runner.run_pipeline`."""
