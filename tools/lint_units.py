"""Lists a build folder's translation units, having checked that they cover every source."""

import json
import re
import subprocess
import sys
from pathlib import Path

commands = json.loads(Path(sys.argv[1], "compile_commands.json").read_text())
units = {Path(it["directory"], it["file"]).resolve() for it in commands}
included = {
    Path(name).resolve() for it in units for name in re.findall("#include<(.*)>", it.read_text())
}
sources = subprocess.check_output(["git", "ls-files", "*.c", "*.cpp"], text=True).splitlines()
if missed := [name for name in sources if Path(name).resolve() not in units | included]:
    sys.exit(f"No target of the build has {', '.join(missed)}, so clang-tidy cannot read it.")
# The long ones first, so that the others fill in beside them.
print(*sorted(units, key=lambda it: -it.stat().st_size * ("unity" in it.name)), sep="\n")
