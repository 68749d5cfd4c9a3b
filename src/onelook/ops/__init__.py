"""The few functions that the model is made of, once for each kind of device."""
