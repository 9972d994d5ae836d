"""Lightning 2.6.6: each kill during a save to S3 leaves a multipart upload that no later job aborts.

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
import lightning
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.plugins.environments import LightningEnvironment
model = BoringModel()
model.register_buffer("large", torch.ones(26 << 20))  # s3fs uploads in parts from 100 MiB
options = {"accelerator": "cpu", "logger": False, "plugins": LightningEnvironment()}
lightning.Trainer(default_root_dir="s3://bucket/run", max_steps=1, **options).fit(model)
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
