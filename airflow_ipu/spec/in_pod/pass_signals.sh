# Starts run_string.sh, and passes SIGTERM on: a kubelet signals only a container's first process.
# The signal goes to the topmost programs that handle it. They stop their own children, and a `tee` after them stays to
# show their last words. If none handles it, all get it. A shell gets it too, but never in its programs' place.
unset IPU_PASS_SIGNALS
is_shell() {
  for path in /bin/sh /bin/bash /bin/dash /bin/zsh /bin/ksh "$bash"; do [ "/proc/$1/exe" -ef "$path" ] && return; done
  return 1
}
find_below() {
  for stat in /proc/[0-9]*/stat; do
    read -r line < "$stat" || continue
    set -- "$1" "${line%% *}" ${line##*) }
    [ "$4" = "$1" ] || continue
    if [ $((${34} >> 14 & 1)) = 0 ]; then
      set -- "$1" "$2" "$scripts"
      find_below "$2"
      if [ "$3" != "$scripts" ]; then :
      elif [ -p "/proc/$2/fd/0" ] && ! [ "/proc/$2/fd/0" -ef "/proc/$$/fd/0" ]; then readers="$readers $2"
      else others="$others $2"
      fi
    elif ! is_shell "$2"; then handlers="$handlers $2"
    else
      [ "$2" = "$command" ] || scripts="$scripts $2"
      shells="$shells $2"
      find_below "$2"
    fi
  done
}
pass_on() {
  shells= scripts= handlers= others= readers=
  find_below $$
  # A script with a trap may have last words too, so what waits for it or reads from it stays.
  [ "$scripts" ] || others="$others $readers"
  kill $shells ${handlers:-$others}
}
bash=$(command -v bash) handlers= scripts=
trap 'woken=yes; pass_on 2>/dev/null' TERM
# A shell starts what it puts in the background with these two ignored.
reset='env --default-signal=INT,QUIT'
$reset /bin/sh -c : 2>/dev/null || reset=
exec 3<&0
# In a session of its own, so that the command's own `kill 0` is not taken for a request to stop.
$(command -v setsid) $reset /bin/sh -c 'eval "$IPU_RUN_STRING"' <&3 3<&- &
command=$!
while woken=; wait $command 2>/dev/null; code=$?; [ "$woken" ]; do :; done
# The container ends with this process, and a program may still be saving.
for pid in $handlers $scripts; do
  while [ -e "/proc/$pid/exe" ]; do sleep 0.1; done
done
exit $code
