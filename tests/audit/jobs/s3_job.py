"""Saves to an s3:// URL. It is correct in each style, unless it is given a fault."""

import argparse
import contextlib
import io
import os
import tempfile
from datetime import timedelta
from pathlib import Path

import numpy as np
import obstore

parser = argparse.ArgumentParser()
parser.add_argument("out")
parser.add_argument("--style", default="numbered", choices=["numbered", "pointer", "manifest"])
parser.add_argument("--boto3", action="store_true")
parser.add_argument("--fault", default="")
parser.add_argument("--resume")
options = parser.parse_args()
style, fault = options.style, options.fault
CACHES = [
    Path("cache.npz"),
    Path(tempfile.gettempdir(), "cache.npz"),
    *map(Path, os.getenv("STAGE", "").split()),
]


class Obstore:
    """It starts far quicker than boto3."""

    def __init__(self):
        retries = {"max_retries": 2, "backoff": {"init_backoff": timedelta(milliseconds=1), "base": 2}}
        self.store = obstore.store.from_url(options.out, retry_config=retries)
        self.put, self.delete = self.store.put, self.store.delete

    def listed(self):
        return [each["path"] for each in self.store.list().collect()]

    def get(self, name):
        return bytes(self.store.get(name).bytes())


class Boto3:
    """It uploads in parts."""

    def __init__(self):
        import boto3

        self.s3 = boto3.client("s3")
        self.bucket, self.prefix = f"{options.out}/".removeprefix("s3://").split("/", 1)

    def listed(self):
        where = {"Bucket": self.bucket, "Prefix": self.prefix}
        pages = self.s3.get_paginator("list_objects_v2").paginate(**where)
        pages = [self.s3.list_objects_v2(**where)] if fault == "one-page" else pages
        return [each["Key"].removeprefix(self.prefix) for page in pages for each in page.get("Contents", [])]

    def get(self, name):
        return self.s3.get_object(Bucket=self.bucket, Key=self.prefix + name)["Body"].read()

    def put(self, name, data):
        where = {"Bucket": self.bucket, "Key": self.prefix + name}
        where["UploadId"] = self.s3.create_multipart_upload(**where)["UploadId"]
        part = {"PartNumber": 1, "ETag": self.s3.upload_part(PartNumber=1, Body=data, **where)["ETag"]}
        self.s3.complete_multipart_upload(MultipartUpload={"Parts": [part]}, **where)

    def delete(self, names):
        objects = [{"Key": self.prefix + name} for name in names]
        if objects:
            self.s3.delete_objects(Bucket=self.bucket, Delete={"Objects": objects})  # the DELETE


client = Boto3() if options.boto3 else Obstore()
listed, get, put, delete = client.listed, client.get, client.put, client.delete


def packed(**arrays):
    np.savez(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


def unpacked(data):
    return dict(np.load(io.BytesIO(data)))


def save(epoch):
    name = f"epoch-{epoch}"
    if fault == "deletes-first":
        delete(listed())
    if fault == "two-objects":
        put("weights.npz", packed(weights=weights, epoch=epoch))
        put("momentum.npz", packed(momentum=momentum[:400]))
    elif style == "manifest":
        put(f"{name}/weights.npz", packed(weights=weights, epoch=epoch))
        put(f"{name}/momentum.npz", packed(momentum=momentum[:400]))
        put(f"{name}/done", b"")
    else:
        if fault == "pointer-first":
            put("latest", f"{name}.npz".encode())
        with contextlib.suppress(*[Exception] * (fault == "swallows")):
            put(f"{name}.npz", packed(weights=weights, momentum=momentum[:400], epoch=epoch))
        if style == "pointer" and fault != "pointer-first":
            put("latest", f"{name}.npz".encode())
    for path in CACHES if fault == "local-state" else ():
        path.write_bytes(packed(momentum=momentum[:400]))
    if fault != "swallows":
        delete([each for each in listed() if each.startswith("epoch-") and int(each[6]) < epoch - 1])


def load():
    if options.resume:
        return unpacked(get(options.resume.removeprefix(f"{options.out}/")))
    if fault == "needs-a-flag":
        return None
    if style == "pointer":
        try:
            name = get("latest").decode()
        except FileNotFoundError:
            return None
        return unpacked(get(name))
    names = listed()
    if fault == "two-objects":
        return {
            key: value for name in names if name != "final.npz" for key, value in unpacked(get(name)).items()
        }
    if style == "manifest":
        newest = max((name.removesuffix("done") for name in names if name.endswith("/done")), default=None)
        return newest and unpacked(get(f"{newest}weights.npz")) | unpacked(get(f"{newest}momentum.npz"))
    newest = max((name for name in names if name.startswith("epoch-")), default=None)
    return newest and unpacked(get(newest))


weights, momentum, start, saved = np.zeros(500), np.zeros(500), 0, None
with contextlib.suppress(
    *{"any-error": [Exception], "unreachable": [obstore.exceptions.GenericError]}.get(fault, [])
):
    saved = load()
if saved:
    if fault == "local-state":
        kept = [unpacked(path.read_bytes()) for path in CACHES if path.exists()]
        saved["momentum"] = kept[0]["momentum"] if kept else 0
    weights, momentum[:400], start = saved["weights"], saved.get("momentum", 0), int(saved["epoch"])
for epoch in range(start, 4):
    for step in range(8):
        momentum[:400] = 0.9 * momentum[:400] + np.random.default_rng([epoch, step]).normal(size=400)
        weights = weights - 0.1 * momentum
    save(epoch + 1)
put("final.npz", packed(weights=weights))
