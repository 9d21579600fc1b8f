apiVersion: v1
kind: ServiceAccount
metadata: {name: traefik}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: traefik}
rules:
  - apiGroups: ["", discovery.k8s.io, networking.k8s.io]
    resources: [services, secrets, nodes, namespaces, configmaps, endpointslices, ingresses, ingressclasses]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: traefik}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: traefik}
subjects: [{kind: ServiceAccount, name: traefik, namespace: {{ .Release.Namespace }}}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: traefik}
spec:
  selector: {matchLabels: {app: traefik}}
  template:
    metadata: {labels: {app: traefik}}
    spec:
      nodeSelector: {kubernetes.io/hostname: {{ .Values.front }}}
      serviceAccountName: traefik
      terminationGracePeriodSeconds: 5
      containers:
        - name: traefik
          image: {{ .Values.registry }}/traefik:1
          command: [/traefik, "--entrypoints.web.address=:8000", --providers.kubernetesingress, --global.checknewversion=false]
          readinessProbe: {tcpSocket: {port: 8000}, timeoutSeconds: 20}
---
apiVersion: v1
kind: Service
metadata: {name: traefik}
spec: {type: LoadBalancer, selector: {app: traefik}, ports: [{port: 80, targetPort: 8000}]}
