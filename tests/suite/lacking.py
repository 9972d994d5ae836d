"""Backends that say what they lack, rightly or not."""

from typing import ClassVar

from plain import PlainBackend
from plain.parallel import PlainParallel
from plain.rank_trainer import PlainRankTrainer
from plain.text import PlainText
from plain.trainer import PlainTrainer
from trainconform.backend import TextPart, Unsupported


class _Trainer(PlainTrainer):
    supports = tuple(name for name in PlainTrainer.supports if name not in ("hooks", "keep", "background"))
    one_slot = True


class _RankTrainer(PlainRankTrainer):
    supports = tuple(name for name in PlainRankTrainer.supports if name not in ("precision", "background"))


class _Parallel(PlainParallel):
    trainer_class = _RankTrainer


class _Text(PlainText):
    encode_batch = TextPart.encode_batch


class Silent(PlainBackend):
    def trainer(self):
        return _Trainer()

    def parallel(self):
        return _Parallel()

    def text(self):
        return _Text()


class Declaring(Silent):
    framework_lacks: ClassVar = {
        "trainer.hooks": "it has no callbacks",
        "trainer.background": "it has one thread",
    }
    adapter_lacks: ClassVar = {
        "text.encode_batch": "it has pad()",
        "trainer.keep": "another callback rotates",
        "parallel.trainer.precision": "it has autocast",
    }


class AddsWhatItsBaseLacks(Declaring):
    text = PlainBackend.text


def _raising(make):
    def text(self):
        raise make()

    return type("Raising", (PlainBackend,), {"text": text})


class _OwnUnsupported(Unsupported):
    def __init__(self):
        Exception.__init__(self, "no vocabulary")


RaisesAsDocumentedBefore = _raising(lambda: Unsupported("no vocabulary"))
RaisesItsOwnClass = _raising(_OwnUnsupported)
RaisesAndSaysWhich = _raising(lambda: Unsupported("no vocabulary", lacking_in="framework"))
RaisesWithATypo = _raising(lambda: Unsupported("no vocabulary", lacking_in="adaptor"))


def _declaring(**attributes):
    return type("Mine", (PlainBackend,), attributes)


Misspelt = _declaring(framework_lacks={"trainer.hoks": "why"})
AsAList = _declaring(adapter_lacks=["text"])
WithoutAReason = _declaring(adapter_lacks={"text": " "})
InBoth = _declaring(framework_lacks={"text": "why"}, adapter_lacks={"text": "why"})
HasTheStore = _declaring(stores=("s3",), framework_lacks={"stores": "why"})
HasThePart = _declaring(framework_lacks={"text": "why"})
HasTheMethod = _declaring(adapter_lacks={"text.encode_batch": "why"})
HasTheField = _declaring(framework_lacks={"trainer.hooks": "why"})
HasTheFieldOnRanks = _declaring(adapter_lacks={"parallel.trainer.precision": "why"})
