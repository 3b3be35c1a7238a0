"""One of the two processes that train for test_trainers.py. It reports to the working directory."""

import faulthandler
import json
import os
from pathlib import Path

import torch.distributed as dist

from harness import command


def counting(run, socket=None):
    """What `run` returns, and how many samples the daemon counted meanwhile, over both ranks."""

    def count():
        dist.barrier()
        done = command("status", "--json", "--socket", socket or os.environ["RINGFEED_SOCKET"])
        dist.barrier()
        return json.loads(done.stdout)["samples_loaded"]

    before = count()
    return {"result": run(), "loaded": count() - before}


if __name__ == "__main__":
    # If it hangs, the test's output says where.
    faulthandler.dump_traceback_later(90)
    import with_accelerate
    import with_lightning

    folder, rank = Path.cwd(), int(os.environ["RANK"])
    # The frameworks use a group that is there. One that meets in a file needs no port to be free.
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    report = {"accelerate": with_accelerate.report(folder), "lightning": with_lightning.report()}
    (folder / f"{rank}.json").write_text(json.dumps(report))
