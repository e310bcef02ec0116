import os
import time
from pathlib import Path

from sb3_safe.checkpoint.atomic import write_atomically


def test_only_stale_temporary_files_of_other_hosts_are_deleted():
    stale, recent, unrelated = Path(".0123abcd.7.00000000.part"), Path(".0123abcd.8.00000000.part"), Path(".film.part")
    for path in (stale, recent, unrelated):
        path.touch()
    for path in (stale, unrelated):
        os.utime(path, (time.time() - 7200,) * 2)
    write_atomically(Path("file"), b"content")
    assert set(Path().iterdir()) == {recent, unrelated, Path("file")}
