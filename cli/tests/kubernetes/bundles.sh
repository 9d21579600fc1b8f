# shellcheck shell=bash
kubectl create namespace shop
helm create web
says 'leaving out a Helm hook' ashlar cluster apply web - --namespace shop --wait 1m < <(helm template web web)
says '^deployment.apps/web.service/web$' kubectl get deployments,services --namespace=shop --output=name
says 'has no objects' ashlar cluster apply web - </dev/null

mkdir base
printf 'resources: [role.yaml]\nconfigMapGenerator: [{name: words, literals: [a=b]}]\n' >base/kustomization.yaml
printf 'apiVersion: kustomize.config.k8s.io/v1beta1\nkind: Kustomization\n' >>base/kustomization.yaml
echo '{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {name: reader}}' >base/role.yaml
says 'is for kustomize' ashlar cluster apply base base
kubectl kustomize base | ashlar cluster apply base - --wait 1m
says words- kubectl get configmaps

# Charts give a namespace to objects that have none. Dropping it must not prune them.
echo '{apiVersion: scheduling.k8s.io/v1, kind: PriorityClass, metadata: {name: high, namespace: shop}, value: 9}' >class.yaml
ashlar cluster apply class class.yaml --wait 1m
made=$(field priorityclass/high .metadata.uid)
sed 's/, namespace: shop//' class.yaml | ashlar cluster apply class - --wait 1m
says "^$made$" field priorityclass/high .metadata.uid

job() {
    ashlar cluster apply migrate - --wait 2m <<YAML
{apiVersion: batch/v1, kind: Job, metadata: {name: migrate}, spec: {ttlSecondsAfterFinished: 0,
  template: {spec: {restartPolicy: Never, containers: [{name: it, image: "migrate:$1"}]}}}}
---
{apiVersion: v1, kind: ConfigMap, metadata: {name: beside}, data: {version: "$2"}}
YAML
}
job 1 a
first=$(field job/migrate .metadata.uid)
job 2 a
[ "$(field job/migrate .metadata.uid)" != "$first" ]
soon says '^migrate:2$' field pods '.items[*].spec.containers[0].image'
# As a kubelet would.
kubectl patch "$(kubectl get pods --output=name)" --subresource=status --patch='{"status": {"phase": "Succeeded"}}'
soon says 'not found' kubectl get job/migrate
# Neither a repair of the bundle nor a new version of it runs the same Job again.
kubectl delete configmap/beside
soon kubectl get configmap/beside
job 2 b
says 'not found' kubectl get job/migrate
job 3 b
kubectl get job/migrate
