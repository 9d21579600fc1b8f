# shellcheck shell=bash
# A second controller in a namespace of its own, at 192.0.2.2. Its etcd is a gateway to the first's, which can be stalled.
unshare --net sleep 900 &
second=$!
has_left() { [ "$(readlink /proc/self/ns/net)" != "$(readlink /proc/$second/ns/net)" ]; }
soon has_left
there=(nsenter "--net=/proc/$second/ns/net")
ip link add eth0 type veth peer name eth0 netns $second
printf 'address add 192.0.2.1/24 dev eth0\nlink set eth0 up\n' | ip -batch -
printf 'address add 192.0.2.2/24 dev eth0\nlink set eth0 up\nlink set lo up\n' | "${there[@]}" ip -batch -
etcd gateway start --endpoints=127.0.0.1:2379 --listen-addr=192.0.2.1:2378 2>/dev/null &
"${there[@]}" etcd gateway start --endpoints=192.0.2.1:2378 --listen-addr=127.0.0.1:2379 2>/dev/null &
etcd=$!
cp -r "$SERVICES/kube-apiserver" second
mapfile -d '' command <"/proc/$(pgrep -x kube-apiserver)/cmdline"
(cd second && exec "${there[@]}" unshare --uts sh -c 'hostname second && exec "$@"' - "${command[@]}" 2>log) &
soon kubectl --server=https://192.0.2.2:6443 --tls-server-name=kubernetes get --raw /readyz

for number in 1 2; do
    cp -r "$SERVICES/kube-api-address" address-$number
    echo "[[\"eth0\", \"192.0.2.$number/24\"]]" >address-$number/links.json
done
(cd address-2 && exec "${there[@]}" ashlar-role-manager kubernetes api-address second 192.0.2.100) &
soon says 192.0.2.100/32 "${there[@]}" ip address
ours address-1 api-address first 192.0.2.100 &
first=$!
# The certificate names the address.
by_address() { curl --silent --max-time 5 --cacert second/ca.pem https://192.0.2.100:6443/readyz; }
says '^ok$' by_address

echo '["192.0.2.1:6443", "192.0.2.2:6443"]' >address-1/servers.json
ours address-1 balancer 2>balancer.log &
balanced() { kubectl --server=https://127.0.0.1:6444 "$@"; }
soon balanced get namespaces
sleep 5
for _ in 1 2 3 4; do balanced get namespaces --watch >/dev/null 2>&1 & done
to_second() { ss --no-header --tcp state established dst 192.0.2.2:6443 | wc -l; }
# One is the balancer's own.
soon says '^[2-9]' to_second

kill -STOP $etcd
soon grep '192.0.2.2:6443 is not ready: these checks fail: etcd' balancer.log
soon says '^[01]$' to_second
for name in 1 2 3 4; do balanced create configmap "after-$name" --request-timeout=20s; done
soon says 192.0.2.100/32 ip address
says '^$' "${there[@]}" ip -brief address show to 192.0.2.100
says '^ok$' by_address

kill -CONT $etcd
soon grep '192.0.2.2:6443 is ready' balancer.log
kill $first
soon says 192.0.2.100/32 "${there[@]}" ip address
