"""The adapter for pytorch-pfn-extras, with its other background writer."""

from pytorch_pfn_extras.writing import ThreadWriter

from trainconform.adapters.ppe import PpeBackend
from trainconform.adapters.ppe.trainer import Setup


class WritesInAThread(PpeBackend):
    setup = Setup(background_writer=ThreadWriter)
