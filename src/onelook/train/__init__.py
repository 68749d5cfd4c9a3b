"""LoRA training through the model and the prefix tree that answer requests. `training.py` has the loop."""
