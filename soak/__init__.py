"""Long runs with real processes: under random kills, and under a crowd of trainers."""
