# shellcheck shell=bash
# What every script here begins with.
export HOME=$PWD KUBECONFIG=$PWD/kubeconfig
unset http_proxy https_proxy HTTP_PROXY HTTPS_PROXY
set -E
trap 'echo "failed: $BASH_COMMAND" >&2' ERR

soon() {
    local deadline=$((SECONDS + 90))
    until "$@" >said 2>&1; do
        [ $SECONDS -lt $deadline ] || { cat said && echo "gave up on: $*" && exit 1; } >&2
        sleep 0.5
    done
}
# says PATTERN COMMAND...: whether the command prints it, however it ends.
says() {
    local said
    said=$("${@:2}" 2>&1) || true
    [[ $said =~ $1 ]] || { echo "wanted $1, got: $said" >&2 && false; }
}
field() { kubectl get "$1" --output="jsonpath={$2}"; }
ours() { cd "$1" && exec ashlar-role-manager kubernetes "${@:2}"; }

# On a node, etcd listens here itself.
etcd gateway start --endpoints="$NODE:2379" --listen-addr=127.0.0.1:2379 2>/dev/null &
soon test -e "$SERVICES/kube-apiserver/identity.pem"
soon ashlar cluster kubeconfig --server https://127.0.0.1:6443 --output kubeconfig
soon kubectl get serviceaccount/default
