"""The history, the mirror and the bucket agree, whatever a real client does."""

import base64
import http.client
import os
import random
import zlib

import pytest

from trainconform.faults import kills, state
from trainconform.stores import UPLOADS

pytestmark = pytest.mark.s3
PART = b"p" * (5 << 20)  # the least that S3 takes for any part but the last


def contents(files):
    return {name: entry.content.read() for name, entry in state.files_under(files).items()}


def changes(history):
    assert not history.blind_spots
    return [str(each) for each in history.operations if each.changes]


@pytest.mark.parametrize("seed", range(3))
def test_random_requests_give_states_that_can_be_restored(store, s3, run, seed):
    rng, model, uploads, models = random.Random(seed), {}, [], {}
    keys = ["a", "b c", "d/e", "d/f+g", "d/h/é%41", "i&<j>", "d/", "k/l/"]
    store.record(run)
    for _ in range(25):
        key, action = rng.choice(keys), rng.choice(["put", "put", "copy", "delete", "many", "start", "end"])
        body = b"" if key.endswith("/") else rng.randbytes(rng.choice([0, 1, 3000]))
        sources = [each for each in sorted(model) if each != key and not each.endswith("/")]
        if action == "delete":
            s3.call("delete_object", key)
            model.pop(key, None)
        elif action == "many":
            doomed = rng.sample(keys, 3)
            s3.call("delete_objects", Delete={"Objects": [{"Key": f"run/{each}"} for each in doomed]})
            model = {name: data for name, data in model.items() if name not in doomed}
        elif action == "copy" and sources and not key.endswith("/"):
            source = rng.choice(sources)
            s3.call("copy_object", key, CopySource=f"trainconform/run/{source}")
            model[key] = model[source]
        elif action == "start" and body:
            uploads.append((key, body, s3.start_upload(key, body)))
        elif action == "end" and uploads:
            key, body, upload = uploads.pop(rng.randrange(len(uploads)))
            if rng.random() < 0.5:
                s3.call("abort_multipart_upload", key, UploadId=upload["UploadId"])
            else:
                s3.call("complete_multipart_upload", key, **upload)
                model[key] = body
        else:
            s3.put(key, body)
            model[key] = body
        models[store.mark()] = dict(model), sorted(f"run/{key}" for key, *_ in uploads)
    history = store.stop().history
    assert changes(history)
    assert history.end == state.take(run)
    for index in rng.sample(sorted(models), 5):
        objects, open_uploads = models[index]
        state.restore(history.state_after(index), run)
        assert contents(state.take(run)) == {key: data for key, data in objects.items() if key[-1] != "/"}
        store.sync()
        assert {key: s3.get(key) for key in s3.listed()} == objects
        assert store.uploads() == open_uploads


def test_each_request_of_an_upload_is_a_kill_point_and_no_object_is_torn(store, s3, run):
    s3.put("old", PART)
    store.record(run)
    upload = s3.start_upload("new", PART)
    source = {"CopySource": "trainconform/run/old", "CopySourceRange": "bytes=0-9"}
    copied = s3.call("upload_part_copy", "new", PartNumber=2, UploadId=upload["UploadId"], **source)
    upload["MultipartUpload"]["Parts"].append({"PartNumber": 2, "ETag": copied["CopyPartResult"]["ETag"]})
    s3.call("complete_multipart_upload", "new", **upload)
    history = store.stop().history
    points = kills.after_each_change(history, 0, len(history.operations) - 1)
    assert [(each.where_in(history), sorted(contents(each.state_in(history)))) for each in points] == [
        ("after `CreateMultipartUpload new`", ["old"]),
        ("after `part 1 of new`", ["old"]),
        ("after `part 2 of new`", ["old"]),
        ("after `CompleteMultipartUpload new`", ["new", "old"]),
    ]
    assert (run / "new").read_bytes() == PART + b"p" * 10
    assert not (run / UPLOADS).exists()
    assert list(history.reads) == ["old"]

    state.restore(points[2].state_in(history), run)
    store.sync()
    (reopened,) = s3.call("list_multipart_uploads")["Uploads"]
    parts = s3.call("list_parts", "new", UploadId=reopened["UploadId"])["Parts"]
    assert [each["Size"] for each in parts] == [len(PART), 10]


def test_a_restored_object_has_its_metadata_its_etag_and_its_time(store, s3, run):
    s3.put("latest", Metadata={"step": "2"})
    s3.call("complete_multipart_upload", "big", **s3.start_upload("big", PART, b"tail"))
    os.utime(run / "big", (1e9, 1e9))
    before, etag = state.take(run), s3.call("head_object", "big")["ETag"]
    s3.put("latest", Metadata={"step": "4"})
    s3.call("delete_object", "big")
    state.restore(before, run)
    store.sync()
    assert s3.call("head_object", "latest")["Metadata"] == {"step": "2"}
    for reply in (s3.call("head_object", "big"), s3.call("list_objects_v2")["Contents"][0]):
        assert (reply["ETag"], reply["LastModified"].timestamp()) == (etag, 1e9)


def test_damage_to_the_mirror_reaches_the_client(store, s3, run):
    s3.put("weights", b"sound", Metadata={"step": "2"})
    (run / "weights").write_bytes(b"wrong")
    store.sync(run)
    assert s3.get("weights") == b"wrong"
    assert s3.call("head_object", "weights")["Metadata"] == {"step": "2"}


def test_a_conditional_write_that_loses_changes_nothing(store, s3, run):
    store.record(run)
    etag = s3.put("lock", b"1", IfNoneMatch="*")["ETag"]
    s3.put("lock", b"2", IfMatch=etag)
    for condition in ({"IfNoneMatch": "*"}, {"IfMatch": etag}):
        with pytest.raises(s3.client.exceptions.ClientError, match="PreconditionFailed"):
            s3.put("lock", b"3", **condition)
    history = store.stop().history
    assert [each.error for each in history.operations] == ["", "", *["412 PreconditionFailed"] * 2]
    assert contents(history.end) == {"lock": b"2"}


def test_s3fs(store, run):
    import s3fs

    files, url = s3fs.S3FileSystem(skip_instance_cache=True), store.url_of(run)
    store.record(run, page_size=1)
    files.makedirs(f"{url}/ckpt", exist_ok=True)
    with files.open(f"{url}/ckpt/tmp", "wb", block_size=len(PART)) as file:
        file.write(PART)
        file.write(b"tail")
    files.mv(f"{url}/ckpt/tmp", f"{url}/ckpt/last")
    files.pipe(f"{url}/ckpt/log", b"line")
    assert files.ls(f"{url}/ckpt") == ["trainconform/run/ckpt/last", "trainconform/run/ckpt/log"]
    assert files.cat_file(f"{url}/ckpt/last", start=-6) == b"pptail"
    assert changes(store.stop().history)[-4:] == [
        "CompleteMultipartUpload ckpt/tmp",
        "CopyObject ckpt/tmp to ckpt/last",
        "DELETE ckpt/tmp",
        "PUT ckpt/log",
    ]


def test_obstore(store, run):
    import obstore

    bucket = obstore.store.from_url(store.url_of(run))
    store.record(run, page_size=1)
    bucket.put("a/big", PART + b"tail", chunk_size=len(PART))
    bucket.put("a b+c", b"1", mode="create")
    with pytest.raises(obstore.exceptions.AlreadyExistsError):
        bucket.put("a b+c", b"2", mode="create")
    assert [each["path"] for each in bucket.list().collect()] == ["a b+c", "a/big"]
    assert bucket.list_with_delimiter()["common_prefixes"] == ["a"]
    bucket.delete(["a b+c"])
    history = store.stop().history
    assert changes(history)[-2:] == ["PUT a b+c", "DELETE a b+c"]
    assert contents(history.end) == {"a/big": PART + b"tail"}


@pytest.mark.parametrize("is_http_chunked", [False, True])
def test_an_aws_chunked_body_with_a_trailing_checksum_is_decoded(store, s3, run, is_http_chunked):
    checksum = base64.b64encode(zlib.crc32(b"weights").to_bytes(4))
    body = b"4;chunk-signature=00\r\nweig\r\n3\r\nhts\r\n0\r\nx-amz-checksum-crc32:%s\r\n\r\n" % checksum
    headers = {
        "Content-Encoding": "aws-chunked",
        "Expect": "100-continue",
        "x-amz-content-sha256": "STREAMING-UNSIGNED-PAYLOAD-TRAILER",
        "x-amz-decoded-content-length": "7",
        "x-amz-trailer": "x-amz-checksum-crc32",
    }
    connection = http.client.HTTPConnection(store.endpoint.removeprefix("http://"))
    connection.request(
        "PUT", "/trainconform/run/w", iter([body[:9], body[9:]]) if is_http_chunked else body, headers
    )
    assert connection.getresponse().status == 200
    connection.close()
    assert s3.get("w") == (run / "w").read_bytes() == b"weights"
    assert "ContentEncoding" not in s3.call("head_object", "w")


@pytest.mark.parametrize(
    "key",
    ["../../escaped", "a//b", "./a", "file/inside", "folder", "link/a", "x" * 256, f"{UPLOADS}/1", "full/"],
)
def test_a_key_that_no_folder_can_hold_is_refused_and_is_a_blind_spot(store, s3, run, tmp_path, key):
    s3.put("file")
    s3.put("folder/file")
    (run / "link").symlink_to(tmp_path.parent)
    before = state.take(tmp_path)
    store.record(run)
    with pytest.raises(s3.client.exceptions.ClientError, match="cannot be recorded"):
        s3.put(key, b"data")
    (blind_spot,) = store.stop().history.blind_spots
    assert blind_spot.startswith(f"`PUT {key}` cannot be recorded")
    assert state.take(tmp_path) == before
    assert not {"escaped", "a"} & {each.name for each in tmp_path.parent.iterdir()}


def test_what_the_history_cannot_explain_is_a_blind_spot(store, s3, run):
    store.record(run)
    s3.put("a")
    with pytest.raises(s3.client.exceptions.ClientError, match="cannot be recorded"):
        s3.call("put_bucket_versioning", VersioningConfiguration={"Status": "Enabled"})
    s3.put("a", Metadata={"step": "4"})
    (run / "local").write_text("not sent")
    assert store.stop().history.blind_spots == [
        "`PUT ?versioning` cannot be recorded: it is not a request that the proxy knows",
        "`PUT a` changes only the object's metadata",
        "local changed on the local disk, and not in the store",
    ]


def test_other_prefixes_are_noted_and_other_buckets_do_not_exist(store, s3, run):
    store.record(run)
    s3.client.put_object(Bucket="trainconform", Key="run.tmp/a")
    with pytest.raises(s3.client.exceptions.NoSuchBucket):
        s3.client.put_object(Bucket="another", Key="run/a")
    history = store.stop().history
    assert (history.operations, history.written_elsewhere) == ([], ["s3://trainconform/run.tmp/a"])
