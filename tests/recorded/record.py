"""Records the real libraries' output here, as a kubelet would serve it. Lines with a local path are dropped.

python -m tests.recorded.record .venv-trainers/bin
"""

import os
import subprocess
import sys
import tempfile
import threading
from datetime import UTC, datetime
from pathlib import Path

from airflow_ipu.spec import bars

HERE = Path(__file__).parent
MODEL = "sentence-transformers/all-MiniLM-L6-v2"
DOWNLOAD = f"from transformers import AutoModel; AutoModel.from_pretrained('{MODEL}').save_pretrained('m')"
INSTALL = "python -m pip install --no-cache-dir --progress-bar on --target site numpy | sed -E 's# (http|/)[^ ]*##g'"
COMMANDS = {
    "trainer": "python $T/with_trainer.py",
    "trainer-older-tqdm": "env -u TQDM_POSITION -u TQDM_MININTERVAL -u TQDM_MINITERS python $T/with_trainer.py",
    "lightning": "python $T/with_lightning.py --without-rich",
    "lightning-rich": "python $T/with_lightning.py",
    "keras": "python $T/with_keras.py",
    "tqdm": "python $T/with_tqdm.py",
    "downloads": f'{INSTALL}; python -c "{DOWNLOAD}"',
}


def run(command, env, folder):
    lines = []

    def copy(pipe):
        lines.extend(datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ ").encode() + line for line in pipe)

    process = subprocess.Popen(command, shell=True, env=env, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    copiers = [threading.Thread(target=copy, args=(pipe,)) for pipe in (process.stdout, process.stderr)]
    for step in (threading.Thread.start, threading.Thread.join):
        for copier in copiers:
            step(copier)
    local = [folder, str(HERE.parent), os.path.abspath(f"{sys.argv[1]}/.."), "://", "Looking in"]
    return process.wait(), [
        line.rstrip(b"\n") + b"\n" for line in lines if not any(each.encode() in line for each in local)
    ]


if __name__ == "__main__":
    for name in sys.argv[2:] or COMMANDS:
        with tempfile.TemporaryDirectory() as folder:
            env = os.environ | bars.env_for(COMMANDS[name]) | {"PYTHONUNBUFFERED": "1", "PYTHONWARNINGS": "ignore"}
            env |= {"PATH": f"{os.path.abspath(sys.argv[1])}:/usr/bin:/bin", "T": str(HERE.parent / "trainers")}
            env |= {"IPU_CHECKPOINT_DIR": folder, "HF_HOME": folder}
            for attempt in (1, 2):
                code, lines = run(COMMANDS[name], env, folder)
                (HERE / f"{name}-{attempt}.log").write_bytes(b"".join(lines).replace(b" " * 1000, b""))
                if code == 0:
                    break
