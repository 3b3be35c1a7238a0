"""Runs ringfeed and its peers side by side; `benches/run` is the entry point."""
