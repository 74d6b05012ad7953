"""The entry point for `--run-path`. Like torchrun, it imports torch first and writes the error file on failure."""

import multiprocessing
import os
import runpy
import sys

from torch.distributed.elastic.multiprocessing.errors import record

if __name__ == "__main__":
    _, start_method, *sys.argv = sys.argv
    if sys.path[0] == os.path.dirname(os.path.realpath(__file__)):
        del sys.path[0]
    multiprocessing.set_start_method(start_method, force=True)
    record(runpy.run_path)(sys.argv[0], run_name="__main__")
