"""PyTorch 2.13.0: on S3, a dcp.save into a used prefix deletes the old .metadata before it has the new one.

If the job is killed there, or the copy fails, no checkpoint loads. Here the copy fails.
It needs moto[server] and s3fs, and uses a server of its own. Exits with 0 if nothing loads.
"""

import os

import fsspec
import s3fs
import torch
import torch.distributed.checkpoint as dcp
from moto.server import ThreadedMotoServer

# None of your own keys or endpoints is used.
for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
os.environ |= {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy", "no_proxy": "127.0.0.1"}
os.environ |= {"AWS_CONFIG_FILE": os.devnull, "AWS_EC2_METADATA_DISABLED": "true"}
fsspec.config.conf.clear()
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
s3fs.S3FileSystem().mkdir("bucket")
URL = "s3://bucket/checkpoint"
moto_app = server._server.app


def refusing(environ, start_response):
    if "HTTP_X_AMZ_COPY_SOURCE" not in environ:
        return moto_app(environ, start_response)
    environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
    start_response("403 Forbidden", [])
    return [b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"]


dcp.save({"weight": torch.ones(4)}, checkpoint_id=URL)
dcp.load({"weight": torch.zeros(4)}, checkpoint_id=URL)
server._server.app = refusing
try:
    dcp.save({"weight": torch.full([4], 2.0)}, checkpoint_id=URL)
except dcp.CheckpointException:
    print(s3fs.S3FileSystem().ls(URL, refresh=True))
try:
    dcp.load({"weight": torch.zeros(4)}, checkpoint_id=URL)
except dcp.CheckpointException as error:
    print(repr(error.failures[0][0]))
else:
    raise SystemExit("not reproduced")
print("reproduced")
