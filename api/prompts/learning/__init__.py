"""Learns a model's language from its chat template, by rendering small conversations and comparing the results."""
