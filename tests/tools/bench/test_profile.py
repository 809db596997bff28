from commands import run, tools
from elsewhere import require
from tensorkiln.codegen import targets
from tensorkiln.tools.bench.profile import Ceilings


def test_the_peak_is_that_of_fused_multiply_adds():
    require("x86-64-v3")
    (objdump,) = tools("objdump")
    library = Ceilings(targets.resolve("x86-64-v3"))._library
    assert "vfmadd" in run(objdump, "-d", library._name)
