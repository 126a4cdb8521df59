"""Writing a report outside a run's folder, where no record says which files are shardrun's.

The page ends with a checksum of itself instead. Only a page that still matches it is replaced.
"""

from itertools import count
from pathlib import Path

from shardrun.trainer.run.checksums import checksum
from shardrun.trainer.run.files import write_text
from shardrun.trainer.run.ownership import is_present, set_aside

_SEAL = "\n<!-- Written by shardrun: {} -->\n"
_SEAL_BYTES = len(_SEAL.format(checksum(b"")))


def _may_replace(path: Path) -> bool:
    if not is_present(path):
        return True
    if path.is_symlink() or not path.is_file():
        return False
    content = path.read_bytes()
    return not content or content[-_SEAL_BYTES:] == _SEAL.format(checksum(content[:-_SEAL_BYTES])).encode()


def free_page(folder: Path) -> Path:
    """Returns `report.html`, or else `report-2.html` and so on: the first that holds nothing of the user's."""
    paths = (folder / ("report.html" if number == 1 else f"report-{number}.html") for number in count(1))
    return next(filter(_may_replace, paths))


def write_page(path: Path, page: str) -> None:
    """Writes the page. A file of that name that is not an unchanged report is set aside."""
    if path.is_dir():
        raise IsADirectoryError(0, "it is a folder")
    if not _may_replace(path):
        set_aside(path.parent, [path.name])
    write_text(path, page + _SEAL.format(checksum(page.encode())))
