"""The screens and questions that the embedded toy model knows. The model itself is the folder `model/`."""
