apiVersion: apps/v1
kind: Deployment
metadata: {name: app}
spec:
  selector: {matchLabels: {app: app}}
  template:
    metadata: {labels: {app: app}}
    spec:
      nodeSelector: {kubernetes.io/hostname: {{ .Values.front }}}
      terminationGracePeriodSeconds: 1
      containers:
        - name: app
          image: {{ .Values.registry }}/app:1
          command: [busybox, sh, -c, "until busybox timeout 10 busybox nc db 5432 </dev/null; do busybox sleep 5; done; exec python3 /shop.py"]
          env: [{name: CREDENTIALS_DIRECTORY, value: /secret}]
          readinessProbe: {tcpSocket: {port: 8000}, timeoutSeconds: 20}
          volumeMounts: [{name: secret, mountPath: /secret}]
      volumes: [{name: secret, secret: {secretName: db}}]
---
apiVersion: v1
kind: Service
metadata: {name: app}
spec: {selector: {app: app}, ports: [{port: 80, targetPort: 8000}]}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: app}
spec:
  rules: [{http: {paths: [{path: /, pathType: Prefix, backend: {service: {name: app, port: {number: 80}}}}]}}]
---
# It is not the app.
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: stranger}
spec:
  selector: {matchLabels: {app: stranger}}
  template:
    metadata: {labels: {app: stranger}}
    spec:
      nodeSelector: {kubernetes.io/hostname: {{ .Values.front }}}
      terminationGracePeriodSeconds: 1
      containers: [{name: stranger, image: "example.test/busybox:1", command: [sleep, "9999"]}]
