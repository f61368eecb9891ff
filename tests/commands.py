"""Strings that must behave alike under bash and under BusyBox."""

# With what each prints, and its exit code.
OUTCOMES = [
    ("sh -c 'exit 3' 2>&1 | tee /dev/null", "", 3),
    ("sh -c 'exit 3'; echo done", "", 3),
    ("echo a\nfalse\necho b", "a", 1),
    ("false || true; echo b", "b", 0),
    ("set +e; false; echo b", "b", 0),
    ("cat <<END\n$# 'a\"\nEND", "0 'a\"", 0),
    ("yes | head -n 1; echo next", "y next", 0),
    ("set -euo pipefail; seq 1000000 2>&1 | tr 1 x | head -n 1 && echo next", "x next", 0),
    ('first="$(A=b yes | head -n 1)"; echo $first', "y", 0),
    ('yes "$(echo a)" | head -n 1', "a", 0),
    ("if yes |\n grep -q y; then echo found; fi", "found", 0),
    ("yes | tee /dev/null | head -n 1", "y", 0),
    ("sh -c 'echo a; exit 3' | head -n 1; echo later", "a", 3),
    ("sh -c 'kill -PIPE $$' | cat; echo later", "", 141),
    # BusyBox loses a signal that comes between a fork and its program's start.
    ("trap 'kill 0' EXIT; sleep 600 & sleep 1; echo a", "a", 0),
    ("trap 'kill 0' EXIT; sleep 600 & sleep 1; sh -c 'exit 3'", "", 3),
    ("kill $$; echo later", "", 143),
    ("sleep 600 & sleep 1; kill $!; wait; echo next", "next", 0),
]

# The braces stand for a program that saves when it gets SIGTERM.
SIGNALLED = [
    "{}",
    "{} | tee /dev/null; echo later",
    "{} & wait",
    "exec {}",
    "trap 'echo trapped' TERM; {}; echo later",
    "trap 'echo trapped' TERM; {} & wait $!",
    "sh -c 'trap \"echo trapped\" TERM; {}'",
    "trap true EXIT; {} # pkill nothing; kill 0",
]
