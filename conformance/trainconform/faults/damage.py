"""Ways to corrupt a saved file. Each returns the folder's new state."""

from trainconform.faults.state import FolderState, with_content


def cut(state: FolderState, name: str, size: int) -> FolderState:
    return with_content(state, name, state[name].content.resized(size))


def flipped(state: FolderState, name: str, offset: int, mask: int = 1) -> FolderState:
    content = state[name].content
    [(byte,)] = content.chunks(offset, offset + 1)
    return with_content(state, name, content.written(offset, bytes([byte ^ mask])))


def removed(state: FolderState, name: str) -> FolderState:
    return {each: entry for each, entry in state.items() if each != name}
