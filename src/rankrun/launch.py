"""`python -m rankrun.launch`: a replacement for `python -m torch.distributed.launch`."""

import sys

from rankrun.cli.main import run_command
from rankrun.cli.run import main

if __name__ == "__main__":
    sys.exit(run_command(lambda: main(sys.argv[1:], legacy=True)))
