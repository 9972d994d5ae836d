"""Lightning 2.6.6: on S3, fit(ckpt_path="last") starts again from step 0, though last.ckpt is there.

ModelCheckpoint lists the folder, gets names without s3://, and looks for them on the local disk.
It needs moto[server] and s3fs, and uses a server of its own. Exits with 0 if the job starts again.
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


class Model(BoringModel):
    def on_train_start(self):
        self.began_at = self.global_step


def start(steps, ckpt_path):
    lightning.Trainer(
        default_root_dir="s3://bucket/run",
        max_steps=steps,
        accelerator="cpu",
        callbacks=ModelCheckpoint("s3://bucket/run", every_n_train_steps=2, save_last=True),
        plugins=LightningEnvironment(),
        logger=False,
        enable_progress_bar=False,
    ).fit(model := Model(), ckpt_path=ckpt_path)
    return model.began_at


start(2, None)
assert start(3, "s3://bucket/run/last.ckpt") == 2
if start(3, "last") != 0:
    raise SystemExit("not reproduced")
print("reproduced")
