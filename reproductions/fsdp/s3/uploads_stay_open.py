"""PyTorch 2.13.0: each kill during a dcp.save to S3 leaves a multipart upload that no later save aborts.

It needs moto[server] and s3fs, and uses a server of its own. Exits with 0 if the uploads pile up.
"""

import os
import signal
import subprocess
import sys

import fsspec
import s3fs
from moto.server import ThreadedMotoServer

JOB = """
import fsspec, torch
fsspec.config.conf.clear()
fsspec.config.conf["s3"] = {"default_block_size": 5 << 20}  # so that 12 MiB are uploaded in parts
import torch.distributed.checkpoint as dcp
dcp.save({"weight": torch.ones(3 << 20)}, checkpoint_id="s3://bucket/checkpoint")
"""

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
moto_app = server._server.app


def killing_at_the_first_part(environ, start_response):
    reply = moto_app(environ, start_response)
    # Parts go up together, so a second one could end the next job.
    if "partNumber=1" in environ["QUERY_STRING"].split("&"):
        job.kill()
        job.wait()
    return reply


server._server.app = killing_at_the_first_part
for _ in range(2):
    job = subprocess.Popen([sys.executable, "-c", JOB])
    assert job.wait() == -signal.SIGKILL
if len(s3fs.S3FileSystem().list_multipart_uploads("bucket")) != 2:
    raise SystemExit("not reproduced")
print("reproduced")
