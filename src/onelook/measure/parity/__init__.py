"""Holds onelook against Transformers + PEFT on one checkpoint. Only this package imports them."""
