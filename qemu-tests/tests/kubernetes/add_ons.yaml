apiVersion: v1
kind: Namespace
metadata: {name: shop, labels: {pod-security.kubernetes.io/enforce: privileged}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: raw, namespace: shop}
spec: {accessModes: [ReadWriteOnce], volumeMode: Block, resources: {requests: {storage: 16Mi}}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: files, namespace: shop}
spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 32Mi}}}
---
# It asks for the paths that Fluent Bit, local-path and Calico do.
apiVersion: v1
kind: Pod
metadata: {name: agent, namespace: shop}
spec:
  containers:
    - name: agent
      image: example.test/busybox:1
      command: [sleep, "9999"]
      securityContext: {privileged: true}
      volumeMounts:
        - {name: id, mountPath: /etc/machine-id}
        - {name: opt, mountPath: /opt}
        - {name: flex, mountPath: /flex}
        - {name: programs, mountPath: /usr, readOnly: true}
  volumes:
    - {name: id, hostPath: {path: /etc/machine-id, type: File}}
    - {name: opt, hostPath: {path: /opt/local-path-provisioner, type: DirectoryOrCreate}}
    - {name: flex, hostPath: {path: /usr/libexec/kubernetes/kubelet-plugins/volume/exec, type: DirectoryOrCreate}}
    - {name: programs, hostPath: {path: /usr}}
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
          command: [sh, -c, "trap 'echo stopped >>/files/history; exit' TERM; echo started >>/files/history; httpd -h /files; sleep 9999 & wait"]
          # It notes whether names still resolve.
          lifecycle: {preStop: {exec: {command: [sh, -c, "nslookup -type=A kubernetes.default.svc.test.internal && echo hook >>/files/history"]}}}
          ports: [{containerPort: 80, hostPort: 8080}]
          volumeMounts: [{name: files, mountPath: /files}]
          volumeDevices: [{name: raw, devicePath: /dev/raw}]
      volumes:
        - {name: files, persistentVolumeClaim: {claimName: files}}
        - {name: raw, persistentVolumeClaim: {claimName: raw}}
---
apiVersion: v1
kind: Service
metadata: {name: keeper, namespace: shop}
spec: {type: LoadBalancer, selector: {app: keeper}, ports: [{port: 80}]}
---
apiVersion: v1
kind: Pod
metadata: {name: shared, namespace: shop}
spec:
  containers: [{name: shared, image: "example.test/busybox:1", command: [sleep, "9999"], volumeMounts: [{name: nfs, mountPath: /nfs}]}]
  volumes: [{name: nfs, nfs: {server: 127.0.0.1, path: /export}}]
---
apiVersion: v1
kind: Pod
metadata: {name: sandboxed, namespace: shop}
spec:
  runtimeClassName: gvisor
  restartPolicy: Never
  containers:
    - name: sandboxed
      image: example.test/busybox:1
      command: [sh, -c, "dmesg | head -1; until [ -e /done ]; do sleep 3; done; exit 7"]
