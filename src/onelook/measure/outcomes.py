"""The former home of `onelook.protocol.outcomes`."""

from onelook.protocol.outcomes import Outcome, distribution, likeliest

__all__ = ["Outcome", "distribution", "likeliest"]
