"""Correct trainers that save to S3 through boto3. `plain.bucket:BucketBackend` names one to the suite.

A snapshot is three objects under `step-N/`, and counts once `step-N/done` is there. The job that started last
owns the prefix, and an earlier one stops at its next save.
"""

import functools
import io
import re
import uuid
from dataclasses import replace
from pathlib import PurePosixPath
from urllib.parse import urlsplit

import numpy as np

from plain.trainer import PlainTrainer
from trainconform.backend import Backend, Snapshot

PART_SIZE = 5 << 20


@functools.cache
def client():
    import boto3

    return boto3.client("s3")


class BucketTrainer(PlainTrainer):
    supports = tuple(name for name in PlainTrainer.supports if name not in ("log", "graph"))
    bucket = None
    """Set while it trains. Otherwise the suite reads its copy of the objects."""

    def train(self, plan, probe):
        url = urlsplit(plan.directory)
        self.bucket, self.prefix = url.netloc, f"{url.path.strip('/')}/"
        return super().train(replace(plan, directory="."), probe)

    # Requests

    def request(self, method, name, **arguments):
        return getattr(client(), method)(Bucket=self.bucket, Key=f"{self.prefix}{name}", **arguments)

    def pages(self):
        return client().get_paginator("list_objects_v2").paginate(Bucket=self.bucket, Prefix=self.prefix)

    def names(self):
        keys = [each["Key"] for page in self.pages() for each in page.get("Contents", ())]
        return [key.removeprefix(self.prefix) for key in keys]

    def get(self, name):
        return self.request("get_object", name)["Body"].read()

    def put(self, name, data):
        if len(data) <= PART_SIZE:
            self.request("put_object", name, Body=data)
            return
        upload = {"UploadId": self.request("create_multipart_upload", name)["UploadId"]}
        parts = []
        for number, start in enumerate(range(0, len(data), PART_SIZE), 1):
            body = data[start : start + PART_SIZE]
            sent = self.request("upload_part", name, PartNumber=number, Body=body, **upload)
            parts.append({"PartNumber": number, "ETag": sent["ETag"]})
        self.request("complete_multipart_upload", name, MultipartUpload={"Parts": parts}, **upload)

    def delete(self, *names):
        objects = [{"Key": f"{self.prefix}{name}"} for name in names]
        if errors := client().delete_objects(Bucket=self.bucket, Delete={"Objects": objects}).get("Errors"):
            raise OSError(errors[0]["Code"])

    def uploads(self):
        pages = (
            client().get_paginator("list_multipart_uploads").paginate(Bucket=self.bucket, Prefix=self.prefix)
        )
        found = [each for page in pages for each in page.get("Uploads", ())]
        return [(each["Key"].removeprefix(self.prefix), each["UploadId"]) for each in found]

    # The start

    def lock(self):
        self.token = uuid.uuid4().bytes
        self.put("owner", self.token)
        self.abort_uploads()

    def abort_uploads(self):
        for name, upload in self.uploads():
            self.request("abort_multipart_upload", name, UploadId=upload)

    def resume(self):
        for snapshot in reversed(self.oldest_first()):
            if self.is_sound(snapshot):
                return self.restore(snapshot)
            self.warn(f"{snapshot.path} is damaged")
            self.delete(snapshot.path / "done")
        raise ValueError("every snapshot is damaged")

    def is_sound(self, snapshot):
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            return all(self.read(snapshot, name) for name in ("weights", "progress", "adam"))
        except client().exceptions.NoSuchKey:
            return False
        except (BotoCoreError, ClientError):
            raise  # the store's failure says nothing of the snapshot
        except Exception:
            return False

    # Saving

    def write(self, step, state):
        self.check_owner()
        for name, arrays in state.items():
            np.savez(buffer := io.BytesIO(), **arrays)
            self.put(f"step-{step}/{name}.npz", buffer.getvalue())
        self.commit(step)
        self.rotate()

    def check_owner(self):
        if self.get("owner") != self.token:
            raise RuntimeError("a later job has taken over")

    def commit(self, step):
        self.put(f"step-{step}/done", b"")

    def rotate(self):
        names = self.names()
        snapshots = sorted(self.among(names), key=lambda snapshot: snapshot.step)
        kept = {each.step for each in snapshots} - {each.step for each in self.doomed(snapshots)}
        steps = {name: int(match[1]) for name in names if (match := re.match(r"step-(\d+)/", name))}
        if doomed := [name for name, step in steps.items() if step not in kept]:
            self.delete(*sorted(doomed, key=lambda name: not name.endswith("/done")))

    def among(self, names):
        matches = filter(None, (re.fullmatch(r"(step-(\d+))/done", name) for name in names))
        return [Snapshot(int(match[2]), PurePosixPath(match[1])) for match in matches]

    def snapshots(self, directory):
        if self.bucket:
            return self.among(self.names())
        return [each for each in super().snapshots(directory) if (each.path / "done").exists()]

    def read(self, snapshot, name):
        if self.bucket:
            return dict(np.load(io.BytesIO(self.get(snapshot.path / f"{name}.npz"))))
        return super().read(snapshot, name)


class OnBoto3(Backend):
    stores = ("s3",)

    def use_store(self):
        client()


class BucketBackend(OnBoto3):
    name = "bucket"
    version = "1.0"

    def trainer(self):
        return BucketTrainer()
