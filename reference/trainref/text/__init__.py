"""From text to tensors. Importing this needs nothing; making a tokenizer needs the `tokenizers` library."""

from trainref.text.tokenizer import BertTokenizer

__all__ = ["BertTokenizer"]
