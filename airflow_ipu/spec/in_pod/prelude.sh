# Makes the command's own shell stop at the first failure, and after a SIGTERM.
ipu_command=$IPU_COMMAND
unset IPU_COMMAND IPU_PRELUDE
ipu_stop() {
  set +eu
  [ "$1" = 143 ] && command kill -0 $! 2>/dev/null && { command wait $!; set -- $?; }
  exit $(($1 ? $1 : 143))
}
trap 'ipu_stop $?' TERM
# `kill 0` tidies up the command's programs, and is not meant for the shell.
kill() {
  case " $* " in *" 0 "* | *" -$$ "*) trap : TERM ;; esac
  command kill "$@"
}
# A bare `wait` would succeed whatever became of the programs. One that was told to stop has not failed.
wait() {
  [ $# = 0 ] || { command wait "$@"; return; }
  ipu_code=0
  for ipu_job in $(jobs -p); do command wait "$ipu_job" || { set -- $?; [ "$1" = 143 ] || ipu_code=$1; }; done
  command wait
  return $ipu_code
}
# In `nvidia-smi | head`, SIGPIPE only says that the reader has had enough.
ipu_unless_unread() {
  [ "$1" = 141 ] && ! (echo) 2>/dev/null && return 0
  return "$1"
}
if (set -o pipefail) 2>/dev/null; then
  set -o pipefail
  for ipu_name in $ipu_writers; do
    ipu_wrapper="$ipu_name() { command $ipu_name \"\$@\" || ipu_unless_unread \$?; }"
    case $(command -v "$ipu_name") in
      */*) ;;
      # BusyBox gives its own programs no path.
      *) [ "$(type "$ipu_name" 2>/dev/null)" = "$ipu_name is $ipu_name" ] || continue ;;
    esac
    (eval "$ipu_wrapper") 2>/dev/null && eval "$ipu_wrapper"
  done
fi
set -e
