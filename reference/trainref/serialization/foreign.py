"""Say what a file in the wrong format looks like."""

import io

from trainref.serialization.errors import DamagedFileError

PICKLE_STARTS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
TORCH_START = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46"  # torch's old format opens by pickling a magic number

_SIGNATURES = {
    b"PK\x03\x04": "a zip archive, such as torch.save and numpy.savez write",
    TORCH_START: "a file from torch.save",
    b"\x93NUMPY": "a NumPy .npy file",
    b"\x89HDF": "an HDF5 file",
    b"\x1f\x8b": "a gzip archive",
    b"GGUF": "a GGUF file",
    b"version https://git-lfs": "a Git LFS pointer, not the file that it stands for",
}


def not_this_format(file: io.RawIOBase, expected: str) -> DamagedFileError:
    file.seek(0)
    return DamagedFileError(f"expected {expected}, but {_appearance(file.read(64))}")


def _appearance(start: bytes) -> str:
    if not start:
        return "it is empty"
    for signature, description in _SIGNATURES.items():
        if start.startswith(signature):
            return f"it looks like {description}"
    if start[4:9] == b"\0\0\0\0{":
        return "it looks like safetensors, which is read from names that end in .safetensors"
    if start.startswith(PICKLE_STARTS):
        return "it looks like a pickle, which is read from names that do not end in .safetensors"
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip()
    if text.startswith((b"{", b"[")):
        return "it looks like JSON"
    if text.startswith(b"<"):
        return "it looks like HTML or XML"
    return f"it starts with {start[:16]!r}"
