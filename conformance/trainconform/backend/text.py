"""The text part."""

from trainconform.backend.part import Part


class TextPart(Part):
    """A BERT tokenizer."""
