# shellcheck shell=bash
says 'violates PodSecurity "baseline' kubectl run root --image=none --privileged
kubectl run root --image=none --privileged --namespace=kube-system
kubectl create secret generic words --from-literal=word=never-logged
soon grep '"verb":"create".*"ashlar:.*"resource":"secrets".*"name":"words"' "$SERVICES/kube-apiserver/audit/audit.log"
says '^0$' grep -c never-logged "$SERVICES/kube-apiserver/audit/audit.log"

says 'were undone: on .* kube-apiserver does not start' ashlar cluster config set kubernetes.flags.kube-apiserver.no-such=1
says 'there is no setting' ashlar cluster config get kubernetes.flags.kube-apiserver.no-such
soon kubectl get serviceaccount/default

# An OIDC issuer with a CA of its own.
issuer=https://127.0.0.1:8443
openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=issuer -addext subjectAltName=IP:127.0.0.1 -keyout key -out cert 2>/dev/null
encode() { basenc --base64url --wrap=0 | tr -d =; }
modulus=$(openssl rsa -in key -noout -modulus | cut -d= -f2 | basenc --decode --base16 | encode)
mkdir -p issuer/.well-known
echo "{\"keys\": [{\"kty\": \"RSA\", \"alg\": \"RS256\", \"e\": \"AQAB\", \"n\": \"$modulus\"}]}" >issuer/keys
echo "{\"issuer\": \"$issuer\", \"jwks_uri\": \"$issuer/keys\"}" >issuer/.well-known/openid-configuration
(cd issuer && exec openssl s_server -quiet -WWW -accept 127.0.0.1:8443 -cert ../cert -key ../key) &
flag=kubernetes.flags.kube-apiserver.oidc
ashlar cluster config set kubernetes.certificates.issuer=- "$flag-issuer-url=$issuer" "$flag-client-id=shop" <cert
claims="{\"iss\": \"$issuer\", \"aud\": \"shop\", \"sub\": \"reader\", \"exp\": $(date -d tomorrow +%s)}"
token=$(printf '{"alg": "RS256"}' | encode).$(printf %s "$claims" | encode)
token=$token.$(printf %s "$token" | openssl dgst -sha256 -sign key | encode)
soon says "$issuer#reader" kubectl --kubeconfig=/dev/null --server=https://127.0.0.1:6443 --token="$token" \
    --certificate-authority="$SERVICES/kube-apiserver/ca.pem" auth whoami

# A list cannot be continued past a compaction.
next=$(kubectl get --raw '/api/v1/namespaces?limit=1' | sed 's/.*"continue":"\([^"]*\)".*/\1/')
kubectl create namespace later
ashlar cluster config set compaction_interval=1s
soon says 'Expired' kubectl get --raw "/api/v1/namespaces?limit=1&continue=$next"

ashlar cluster config set etcd_quota=4MiB
head -c 900000 /dev/urandom >filler
for name in 1 2 3 4 5; do kubectl create configmap "filler-$name" --from-file=filler || true; done
soon says 'etcd is over its quota of 4 MiB' kubectl create configmap more --dry-run=server
ashlar cluster config set etcd_quota=64MiB
soon kubectl create configmap more
