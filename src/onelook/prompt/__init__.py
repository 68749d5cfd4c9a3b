"""Images to patches, questions to token ids, and label logits to probabilities."""
