# Two web servers, one on each worker, with every kind of volume and Service that the tests ask about.
apiVersion: apps/v1
kind: Deployment
metadata: {name: web, namespace: shop}
spec:
  replicas: 2
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec:
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {app: web}}}
      containers:
        - name: web
          image: example.test/busybox:1
          command:
            - sh
            - -c
            - |
              trap 'echo stopped >>/data/history; sync; exit' TERM
              echo started | tee -a /data/history
              mkdir -p /www && hostname >/www/index.html && httpd -h /www
              sleep 99999 & wait
          volumeMounts:
            - {name: config, mountPath: /config}
            - {name: secret, mountPath: /secret}
            - {name: data, mountPath: /data}
            - {name: programs, mountPath: /usr, readOnly: true}
      volumes:
        - {name: config, configMap: {name: words}}
        - {name: secret, secret: {secretName: words, defaultMode: 0400}}
        - {name: data, hostPath: {path: /var/shop, type: DirectoryOrCreate}}
        # For curl.
        - {name: programs, hostPath: {path: /usr}}
---
apiVersion: v1
kind: Service
metadata: {name: web, namespace: shop}
spec:
  type: NodePort
  selector: {app: web}
  ports: [{name: http, port: 80, nodePort: 30080}]
---
apiVersion: v1
kind: Service
metadata: {name: each, namespace: shop}
spec:
  clusterIP: None
  selector: {app: web}
  ports: [{name: http, port: 80}]
---
apiVersion: v1
kind: ConfigMap
metadata: {name: words, namespace: shop}
data: {word: plain}
---
apiVersion: v1
kind: Secret
metadata: {name: words, namespace: shop}
stringData: {word: never-in-the-clear}
---
# Last, since the order in a bundle must not matter.
apiVersion: v1
kind: Namespace
metadata: {name: shop, labels: {pod-security.kubernetes.io/enforce: privileged}}
