"""An S3 server on loopback, as a place where the fault engine can record a job. Linux only.

    job --> proxy (records, injects faults, pages listings) --> moto or SeaweedFS
              |
              +--> a local folder that mirrors the bucket, and a `History` of it

`Store.sync` makes the bucket match the folder, and each request that changes the bucket is applied to the
folder. So whatever takes, restores or damages a folder works on a bucket too.

The fault model: an object appears whole or not at all, and is durable once it does. So the bucket after a
request is the bucket that a kill there would leave. A delete of many keys may stop between them. An upload
in parts stays open until it is completed or aborted. Any request may be refused, and any reply may be lost.
"""

from trainconform.stores.client import Store, running_store
from trainconform.stores.faults import FailedRequest, Failure, Fault, Inject, Request, StoreRecording
from trainconform.stores.mirror import UPLOADS
from trainconform.stores.servers import KINDS, require_store

__all__ = [
    "KINDS",
    "UPLOADS",
    "FailedRequest",
    "Failure",
    "Fault",
    "Inject",
    "Request",
    "Store",
    "StoreRecording",
    "require_store",
    "running_store",
]
