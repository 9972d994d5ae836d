"""Cuts the server's flat listing into pages, as ListObjects and ListObjectsV2 specify.

A page may be shorter than the client asked for. A common prefix counts as one key.
"""

from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from urllib.parse import quote, unquote

from trainconform.stores.messages import BUCKET, Message, Reply, tags
from trainconform.stores.upstream import Listed

_MAX_KEYS = 1000


def page_of(
    message: Message, objects: Iterable[Listed], modified: Callable[[str], float], page_size: int | None
) -> Reply:
    query, is_v2 = message.query, message.api == "ListObjectsV2"
    if not (asked := query.get("max-keys", str(_MAX_KEYS))).isdecimal():
        return Reply.error(400, "InvalidArgument", "max-keys must be a whole number")
    prefix, delimiter, token = (
        query.get("prefix", ""),
        query.get("delimiter"),
        query.get("continuation-token"),
    )
    after = unquote(token) if is_v2 and token else query.get("start-after" if is_v2 else "marker", "")
    entries: dict[str, Listed | None] = {}
    for each in objects:
        head, found, _ = each.key[len(prefix) :].partition(delimiter) if delimiter else ("", "", "")
        name = prefix + head + found if found else each.key
        if name > after:
            entries[name] = None if found else each
    # Code points sort as their UTF-8 bytes do.
    names = sorted(entries)[: min(int(asked), page_size or _MAX_KEYS, _MAX_KEYS)]
    is_truncated = 0 < len(names) < len(entries)

    def encoded(text: str | None) -> str | None:
        return quote(text) if text and query.get("encoding-type") == "url" else text

    content = tags(
        Name=BUCKET,
        Prefix=encoded(prefix) if is_v2 else prefix,
        Delimiter=encoded(delimiter) or None,
        MaxKeys=asked,
        EncodingType=query.get("encoding-type"),
        IsTruncated=str(is_truncated).lower(),
    )
    if is_v2:
        content += tags(
            KeyCount=len(names),
            StartAfter=encoded(query.get("start-after")),
            ContinuationToken=token,
            NextContinuationToken=quote(names[-1], safe="") if is_truncated else None,
        )
    else:
        following = names[-1] if is_truncated and delimiter else None
        content += tags(Marker=encoded(after), NextMarker=encoded(following))
    for listed in filter(None, map(entries.get, names)):
        when = datetime.fromtimestamp(modified(listed.key), UTC).isoformat(timespec="milliseconds")
        fields = tags(
            Key=encoded(listed.key),
            LastModified=when.replace("+00:00", "Z"),
            ETag=listed.etag,
            Size=listed.size,
            StorageClass="STANDARD",
        )
        content += f"<Contents>{fields}</Contents>"
    for name in names:
        if entries[name] is None:
            content += f"<CommonPrefixes>{tags(Prefix=encoded(name))}</CommonPrefixes>"
    return Reply.of_xml("ListBucketResult", content)
