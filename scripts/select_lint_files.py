"""select_lint_files.py COMPILE_COMMANDS CHANGED_FILE...

Prints the translation units that clang-tidy must check: those that contain a changed source file,
and for each changed header that none of them includes, one that does. A unit may be a unity batch.
"""

import json
import re
import sys
from functools import cache
from pathlib import Path


@cache
def find_included_files(path: Path) -> frozenset[Path]:
    """Returns `path` and the project's files that it includes, directly or not."""
    names = re.findall(r'^#include "(.*)"', path.read_text(), re.MULTILINE)
    roots = (Path("src"), Path("tests"), path.parent)
    files = {(root / name).resolve() for name in names for root in roots if (root / name).is_file()}
    return frozenset({path}.union(*map(find_included_files, files)))


def main(compile_commands: str, *changed_files: str) -> None:
    files = {Path(entry["file"]) for entry in json.loads(Path(compile_commands).read_text())}
    units = sorted(file for file in files if file.suffix == ".cpp" or "Unity" in file.parts)
    unchecked = {Path(file).resolve() for file in changed_files}
    # Sources come first, since the units that they select also cover most headers.
    for suffixes in ({".cpp"}, {".h"}):
        for unit in units:
            if any(file.suffix in suffixes for file in unchecked & find_included_files(unit)):
                print(unit)
                unchecked -= find_included_files(unit)


if __name__ == "__main__":
    main(*sys.argv[1:])
