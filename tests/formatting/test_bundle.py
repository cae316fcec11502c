"""The page's script, as joined from its modules."""

import re
from collections import Counter

from tensorprint.formatting import bundle


def test_the_modules_can_share_one_scope():
    code = "\n".join(path.read_text("utf-8") for path in bundle.ASSETS.glob("*.js"))
    names = re.findall(r"^(?:export )?(?:function|class|const|let) (\w+)", code, re.MULTILINE)
    assert len(names) > 100
    assert [name for name, count in Counter(names).items() if count > 1] == []


def test_the_script_can_stand_inside_a_page():
    script = bundle.build_script()
    assert "startExplorers(document)" in script
    assert not re.search(r"^(import|export) |</script|<!--", script, re.MULTILINE)
