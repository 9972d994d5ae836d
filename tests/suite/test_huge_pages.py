from trainconform.harness.huge_pages import used_ranges

MIB = 1 << 20


def mapping(start, size, used, flags="rw-p", name=""):
    """In MiB."""
    return (
        f"{start * MIB:x}-{(start + size) * MIB:x} {flags} 00000000 00:00 0      {name}\n"
        f"Size:  {size << 10} kB\nRss:  {used << 10} kB\nAnonymous:  {used << 10} kB\nVmFlags: rd wr\n"
    ).encode()


def test_only_private_memory_that_is_mostly_in_use_is_collapsed():
    smaps = [
        mapping(100, 80, 79, name="[heap]"),
        mapping(200, 64, 1),
        mapping(300, 8, 8, name="[stack]"),
        mapping(400, 8, 8, flags="rw-s"),
        mapping(500, 8, 7),
    ]
    assert used_ranges(b"".join(smaps)) == [range(100 * MIB, 180 * MIB), range(500 * MIB, 508 * MIB)]


def test_a_small_process_is_left_alone():
    assert used_ranges(mapping(100, 40, 40)) == []
