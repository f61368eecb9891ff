"""kubeexec POD COMMAND...: runs a command in a worker pod, as a launcher does."""

import json
import os
import signal
import socket
import sys
from pathlib import Path

if __name__ == "__main__":
    with socket.socket(socket.AF_UNIX) as node:
        node.connect(os.environ["IPU_SANDBOX_EXEC"])
        request = {"namespace": os.environ["IPU_SANDBOX_NAMESPACE"], "pod": sys.argv[1], "argv": sys.argv[2:]}
        node.sendall(json.dumps(request).encode() + b"\n")
        signal.signal(signal.SIGTERM, lambda *_: node.sendall(b"terminate\n"))
        for line in node.makefile("rb"):
            if line.startswith(b"exit "):
                sys.exit(int(line[5:]))
            sys.stdout.buffer.write(line[1:])
            sys.stdout.buffer.flush()
    sys.exit(f"{Path(sys.argv[0]).stem}: lost the connection to {sys.argv[1]}")
