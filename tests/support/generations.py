"""Control over what a generation says, and a view of what it was chosen from."""

import itertools

from onelook.prompt.sampling import Sampler


def dictate(monkeypatch, tokens):
    """Every generation says these tokens, over and over. The model still computes each step."""
    scripts = {}
    monkeypatch.setattr(Sampler, "__call__", lambda self, _: next(scripts.setdefault(self, itertools.cycle(tokens))))


def record_logits(monkeypatch):
    """Returns a mapping that fills with each generation's logits, step by step."""
    seen, sample = {}, Sampler.__call__

    def recorded(self, logits):
        seen.setdefault(self, []).append(logits.copy())
        return sample(self, logits)

    monkeypatch.setattr(Sampler, "__call__", recorded)
    return seen
