# Runs before a server gets SIGTERM. Its pod has just left the Service, and every node must first hear of that.
# It then waits, for at most $1 seconds, until the server has no open connection.
sleep 2
IFS=. read -r a b c d <<END
$IPU_POD_IP
END
address=$(printf '%02X%02X%02X%02X' "$d" "$c" "$b" "$a" 2>/dev/null) || address=
left=$1
while [ $((left -= 1)) -ge 0 ] && grep -qs "^ *[0-9]*: [0-9A-F]*$address:$(printf %04X "$IPU_SERVE_PORT") [0-9A-F:]* 01 " /proc/net/tcp /proc/net/tcp6; do
  sleep 1
done
