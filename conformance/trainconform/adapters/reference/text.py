"""trainref's BertTokenizer."""

from trainconform.backend import TextPart


class Text(TextPart):
    pass
