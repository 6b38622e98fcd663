"""Keeps the npu device out of a program until the program asks for it.

A package of its own, because Python loads it as it starts, and PyTorch calls it halfway through
`import torch_npu` too. It must be quick to import, and any exception here would break others.

PYTEST_DONT_REWRITE: pytest would warn that it came too late for that.
"""

import sys

from _softnpu_autoload import asking, imports, loading


def autoload() -> None:
    """What `import torch` calls. It loads the device, or else leaves ways to ask for it."""
    try:
        import torch

        from softnpu._base import installation

        imports.install()  # softnpu.pth has, unless the package is outside site-packages
        slot_is_free = torch.device("privateuseone").type == "privateuseone"  # or its holder's name
        if "torch_npu" in sys.modules or not slot_is_free or asking.disabled():
            return
        installation.refuse_the_real_torch_npu()  # `import torch_npu` might reach either
        if asking.asked():
            loading.load_device()
        else:
            from _softnpu_autoload._compat import stand_ins

            stand_ins.install()
    except Exception as error:
        asking.give_up(error)
