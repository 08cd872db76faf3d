"""The ways in which a module's files go wrong."""

from collections.abc import Iterator
from pathlib import Path


def each_damage(folder: Path) -> Iterator[str]:
    """Damage one file in one way, give its name, and mend it before the next."""
    for path in [folder / "manifest.json", folder / "weights.bin", *folder.glob("module-*.so")]:
        whole = path.read_bytes()
        cuts = [whole[:length] for length in (0, 1, 40, len(whole) // 2, len(whole) - 1)]
        places = {*range(0, min(len(whole), 120), 7), *range(0, len(whole), len(whole) // 20), len(whole) - 1}
        places.discard(whole.find(b'"format_version": ') + 18)  # a later version is no damage
        flips = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in sorted(places)]
        for contents in [*cuts, *flips, whole + b"\n", bytes(len(whole))]:
            path.write_bytes(contents)
            yield path.name
        path.unlink()
        yield path.name
        path.mkdir()
        yield path.name
        path.rmdir()
        path.write_bytes(whole)
