"""The adapter for Hugging Face's transformers: its BERT tokenizer. Nothing is downloaded."""

from importlib import metadata

import transformers

from trainconform.adapters.transformers.text import Text
from trainconform.backend import Backend


class TransformersBackend(Backend):
    name = "transformers"
    version = str(transformers.__version__)

    def __init__(self, device: str = "cpu") -> None:
        super().__init__(device)
        self.packages = {"tokenizers": metadata.version("tokenizers")}

    def text(self) -> Text:
        return Text()
