import json
import re
from collections import defaultdict

import pytest
from install_support import output


def template_sizes(file):
    rows = (line.split() for line in output(["nm", "--format=posix", file]).splitlines())
    return {row[0]: row[3] for row in rows if len(row) == 4 and row[1] in "Wt"}


@pytest.mark.parametrize("product", ["bin/strait", "lib/libstrait.so"])
def test_the_linker_keeps_the_optimised_copies_of_templates(bin_dir, product):
    """A copy is known by its size. Every function of the text's hot code must be an -O2 one."""
    build = bin_dir.parent
    optimised, of_text = defaultdict(set), set()
    for entry in json.loads((build / "compile_commands.json").read_text()):
        file = build / entry["output"]
        fully = re.findall(r" -O(\w)", entry["command"])[-1] in "23"
        if fully and file.is_relative_to(build / "src") and file.exists():
            for name, size in template_sizes(file).items():
                optimised[name].add(size)
                if "strait_text.dir" in file.parts and "." not in name:
                    of_text.add(name)
    linked = template_sizes(build / product)
    shared = {name for name in of_text & linked.keys() if "_GLOBAL__N_" not in name}
    assert any("nlohmann" in name for name in shared)
    assert [name for name in shared if linked[name] not in optimised[name]] == []
