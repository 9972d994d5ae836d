"""The two ways in which a file that exists can fail to load."""


class DamagedFileError(ValueError):
    """The file is cut, altered, past a limit, or not in the format that its name says."""


class DamagedShardError(DamagedFileError):
    """A manifest is whole, but a shard that it names is missing, cut, altered or from another save."""


class NewerFormatError(ValueError):
    """A later trainref wrote the file. This is not damage: do not discard it."""


def check_version(found: int, supported: int) -> None:
    """Call only with a version that a checksum vouches for, or damage would pass for a newer format."""
    if found > supported:
        raise NewerFormatError(
            f"its format is version {found}, and this trainref reads up to version {supported}; "
            "upgrade trainconform to load it"
        )
    if found < 1:
        raise DamagedFileError(f"its format version is {found}, expected 1 to {supported}")
