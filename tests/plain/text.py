from trainconform.backend import TextPart


class PlainText(TextPart):
    pass
