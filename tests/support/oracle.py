"""The tests hold onelook against the same oracle as the benchmarks do."""

from benchmarks.cua_prompt import SYSTEM_PROMPT
from benchmarks.oracle import Oracle

__all__ = ["SYSTEM_PROMPT", "Oracle"]
