"""Lightning 2.6.6: when S3 refuses each save with 403, fit returns as if all were well.

s3fs raises PermissionError, which _atomic_save swallows.
It needs moto[server] and s3fs, and uses a server of its own. Exits with 0 if fit returns with nothing saved.
"""

import os

import fsspec
import lightning
import s3fs
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.plugins.environments import LightningEnvironment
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
moto_app = server._server.app


def refusing_writes(environ, start_response):
    if environ["REQUEST_METHOD"] != "PUT" or not environ["PATH_INFO"].endswith(".ckpt"):
        return moto_app(environ, start_response)
    environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"]))
    start_response("403 Forbidden", [])
    return [b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"]


server._server.app = refusing_writes
lightning.Trainer(
    default_root_dir="s3://bucket/run",
    max_steps=4,
    accelerator="cpu",
    callbacks=ModelCheckpoint("s3://bucket/run", every_n_train_steps=2, save_top_k=-1),
    plugins=LightningEnvironment(),
    logger=False,
    enable_progress_bar=False,
).fit(BoringModel())
if s3fs.S3FileSystem().find("bucket"):
    raise SystemExit("not reproduced")
print("reproduced")
