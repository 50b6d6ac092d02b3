"""Seeded training programs, each of which must end with one-process PyTorch's weights or a listed refusal.

`program` draws one, `data` and `model` give it samples and layers, `distributed` and `alone` train it, and
`check` compares the two. `python -m tests.programs --count 2000` is the long sweep.
"""
