# shellcheck shell=sh
# The baseline for the first pod: the same programs, started as plainly as they allow. It runs as a node's one service.
# One token is good for everything, etcd has no TLS, and there is no election, audit log, DNS or WireGuard.
set -eu
address=$(ip -4 -o address show scope global | awk '{ sub("/.*", "", $4); print $4; exit }')
echo 'token,admin,admin,system:masters' >tokens
cat >kubeconfig <<END
{apiVersion: v1, kind: Config, current-context: it, contexts: [{name: it, context: {cluster: it, user: it}}],
  clusters: [{name: it, cluster: {server: "https://127.0.0.1:6443", insecure-skip-tls-verify: true}}],
  users: [{name: it, user: {token: token}}]}
END
cat >containerd.toml <<END
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "ashlar.invalid/sandbox:1"
netns_mounts_under_state_dir = true
disable_apparmor = true
cni = { bin_dir = "/usr/lib/cni", conf_dir = "$PWD" }
END
echo '{"cniVersion": "1.0.0", "name": "it", "type": "ptp", "ipam": {"type": "host-local", "subnet": "10.244.0.0/24"}}' >it.conf
key=$PWD/key.pem
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=it -keyout "$key" -out ca.pem -config /dev/null
cat ca.pem >>"$key"
tls="--tls-cert-file=$key --tls-private-key-file=$key"
call() { /usr/bin/curl -fsk -H 'Authorization: Bearer token' -H 'Content-Type: application/yaml' "https://127.0.0.1:6443$1" ${2:+--data-binary "$2"}; }
quietly() { "$@" >"$1.log" 2>&1; }

quietly etcd --log-level=error &
# shellcheck disable=SC2086
quietly kube-apiserver $tls --etcd-servers=http://127.0.0.1:2379 --token-auth-file=tokens --authorization-mode=Node,RBAC \
    --advertise-address="$address" --service-cluster-ip-range=10.96.0.0/16 --service-account-issuer=https://it \
    --service-account-key-file="$key" --service-account-signing-key-file="$key" &
quietly containerd --config containerd.toml &
(
    until [ -S /run/containerd/containerd.sock ]; do sleep 1; done
    for archive in /usr/lib/ashlar/images/*; do ctr --namespace k8s.io images import "$archive" >/dev/null; done
    # shellcheck disable=SC2086
    quietly kubelet $tls --kubeconfig=kubeconfig --make-iptables-util-chains=false --volume-plugin-dir="$PWD/plugins"
) &
quietly kube-proxy --kubeconfig=kubeconfig --proxy-mode=nftables &
until call /readyz >/dev/null; do sleep 3; done
echo "the API server answers"
quietly kube-controller-manager --kubeconfig=kubeconfig --leader-elect=false --secure-port=0 --root-ca-file="$PWD/ca.pem" \
    --flex-volume-plugin-dir="$PWD/plugins" &
quietly kube-scheduler --kubeconfig=kubeconfig --leader-elect=false --secure-port=0 &
until call /api/v1/namespaces/default/pods "$POD" >/dev/null; do sleep 3; done
echo "the controller manager has started"
until call /api/v1/namespaces/default/pods/first | grep -q '"phase": *"Running"'; do sleep 3; done
echo "a pod runs"
wait
