# What a new cluster runs as it is: a web server on a claim, and a client beside it.
apiVersion: v1
kind: Namespace
metadata: {name: shop}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: pages, namespace: shop}
spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 32Mi}}}
---
apiVersion: v1
kind: Pod
metadata: {name: web, namespace: shop, labels: {app: web}}
spec:
  containers:
    - name: web
      image: example.test/busybox:1
      command: [sh, -c, "echo served >/pages/index.html; exec httpd -f -h /pages"]
      volumeMounts: [{name: pages, mountPath: /pages}]
  volumes: [{name: pages, persistentVolumeClaim: {claimName: pages}}]
---
apiVersion: v1
kind: Pod
metadata: {name: client, namespace: shop}
spec:
  containers: [{name: client, image: "example.test/busybox:1", command: [sleep, "9999"]}]
---
apiVersion: v1
kind: Service
metadata: {name: web, namespace: shop}
spec: {selector: {app: web}, ports: [{port: 80}]}
