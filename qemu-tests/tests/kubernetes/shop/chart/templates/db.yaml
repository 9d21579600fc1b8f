apiVersion: v1
kind: Secret
metadata: {name: db}
stringData: {db-password: {{ randAlphaNum 16 | quote }}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: db}
spec:
  serviceName: db
  selector: {matchLabels: {app: db}}
  template:
    metadata: {labels: {app: db}}
    spec:
      nodeSelector: {kubernetes.io/hostname: {{ .Values.back }}}
      containers:
        - name: postgres
          image: {{ .Values.registry }}/postgres:1
          command:
            - sh
            - -ec
            - |
              if [ ! -e /data/db ]; then
                busybox rm -rf /data/new
                initdb /data/new --locale=C --username=shop --pwfile=/secret/db-password --auth=password --no-sync
                echo 'host all all all password' >>/data/new/pg_hba.conf
                busybox sync && busybox mv /data/new /data/db
              fi
              exec postgres -D /data/db -h '*' -k '' -c jit=off -c shared_buffers=16MB
          ports: [{name: sql, containerPort: 5432}]
          readinessProbe: {tcpSocket: {port: sql}, timeoutSeconds: 20}
          lifecycle: {preStop: {exec: {command: [pg_ctl, stop, -D, /data/db, -m, fast]}}}
          volumeMounts: [{name: data, mountPath: /data}, {name: secret, mountPath: /secret}]
      volumes: [{name: secret, secret: {secretName: db}}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 256Mi}}}
---
apiVersion: v1
kind: Service
metadata: {name: db}
spec: {selector: {app: db}, ports: [{port: 5432}]}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: db}
spec:
  podSelector: {matchLabels: {app: db}}
  ingress: [{from: [{podSelector: {matchLabels: {app: app}}}], ports: [{port: sql}]}]
