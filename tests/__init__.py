"""The tests. With REMEDIS_CHECKOUT=DIR they run against the product in that checkout, such as an older release."""

import importlib
import os
import sys
from pathlib import Path

if checkout := os.environ.get("REMEDIS_CHECKOUT"):
    if not Path(checkout, "remedis", "__init__.py").is_file():
        raise SystemExit(f"REMEDIS_CHECKOUT is {checkout}, which holds no package remedis")
    # Only the product is taken from there: that checkout has a `tests` package too.
    sys.path.insert(0, str(Path(checkout).resolve()))
    importlib.import_module("remedis")
    del sys.path[0]
