apiVersion: v1
kind: Namespace
metadata: {name: shop}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: fast}
provisioner: ashlar/local
parameters: {disk: fast}
volumeBindingMode: WaitForFirstConsumer
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: files, namespace: shop}
spec: {storageClassName: fast, accessModes: [ReadWriteOnce], resources: {requests: {storage: 32Mi}}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: keeper, namespace: shop}
spec:
  selector: {matchLabels: {app: keeper}}
  template:
    metadata: {labels: {app: keeper}}
    spec:
      containers:
        - name: keeper
          image: example.test/busybox:1
          command: [sh, -c, "trap 'echo stopped >>/files/history; exit' TERM; echo started >>/files/history; sleep 9999 & wait"]
          lifecycle: {preStop: {exec: {command: [sh, -c, "echo hook >>/files/history"]}}}
          volumeMounts: [{name: files, mountPath: /files}]
      volumes: [{name: files, persistentVolumeClaim: {claimName: files}}]
