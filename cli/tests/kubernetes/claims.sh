# shellcheck shell=bash
# The Node is made up, so this script says what its worker would.
kubectl create --filename=- <<<'{apiVersion: v1, kind: Node, metadata: {name: "n", labels: {kubernetes.io/hostname: "n"}}}'
claim() {
    kubectl create --filename=- <<YAML
{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: $1, annotations: {volume.kubernetes.io/selected-node: "n"}},
  spec: {accessModes: [$2], resources: {requests: {storage: 1G}}}}
YAML
}
holds() { kubectl annotate --overwrite node/n "ashlar/volumes={\"held\": {$1}, \"failures\": {${2:-}}}"; }
volume() { echo "\"$name\": {\"claim\": \"default/data\", \"bytes\": $(($1 << 20)), \"is_block\": false, \"disk\": \"\"}"; }
orders() { field node/n '.metadata.annotations.ashlar/volume-orders'; }

soon says 'ashlar-local \(default\)' kubectl get storageclasses
claim shared ReadWriteMany
soon says 'ask for ReadWriteOnce' kubectl describe pvc/shared
claim large ReadWriteOnce
holds '' "\"pvc-$(field pvc/large .metadata.uid)\": \"there is no room\""
soon says 'n: there is no room' kubectl describe pvc/large
soon says '^$' field pvc/large '.metadata.annotations.volume\.kubernetes\.io/selected-node'

claim data ReadWriteOnce
name=pvc-$(field pvc/data .metadata.uid)
soon says "$name.*create.*$((954 << 20))" orders
holds "$(volume 954)"
soon says Bound field pvc/data .status.phase
kubectl patch pvc/data --patch='{"spec": {"resources": {"requests": {"storage": "2Gi"}}}}'
soon says grow orders
holds "$(volume 2048)"
soon says '^2Gi$' field pvc/data .status.capacity.storage
kubectl delete pvc/data
soon says delete orders
holds ''
soon says 'No resources' kubectl get pv
# One that Kubernetes has forgotten is shown, and kept.
holds "$(volume 2048)"
soon says 'Retain +Released +default/data' kubectl get pv
says '^$' orders

kubectl create service loadbalancer web --tcp=80
soon says 'kubernetes.load_balancer_range=' kubectl describe service/web
ashlar cluster config set kubernetes.load_balancer_range=192.0.2.200-192.0.2.200
soon says '^192.0.2.200$' field service/web '.status.loadBalancer.ingress[0].ip'
kubectl patch node/n --subresource=status --patch='{"status": {"conditions": [{"type": "Ready", "status": "True"}]}}'
soon says '^n$' field service/web '.status.conditions[0].message'
kubectl create service loadbalancer more --tcp=80
soon says 'is taken' kubectl describe service/more
kubectl patch service/web --patch='{"spec": {"type": "ClusterIP"}}'
soon says '^192.0.2.200$' field service/more '.status.loadBalancer.ingress[0].ip'
soon says '^$' field service/web .status.conditions
