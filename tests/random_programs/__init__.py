"""Seeded random programs, compared with eager. For a long run: `python -m random_programs --count 1000` in tests/."""
