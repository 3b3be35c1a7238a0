"""The `ringfeed` command, as `python -m ringfeed` or run by this file's path."""

import os
import sys
import types

if __name__ == "__main__":
    if not __package__:
        # Run by its path, as loaders and the daemon run it, it must use the package that it lies
        # in, whatever `import ringfeed` would find. The command needs nothing of `__init__`.
        package = sys.modules["ringfeed"] = types.ModuleType("ringfeed")
        package.__path__ = [os.path.dirname(os.path.abspath(__file__))]

    from ringfeed._command import main

    sys.exit(main())
