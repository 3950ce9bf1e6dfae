# The relay as a native sidecar (Kubernetes 1.29 and later): it starts before the application and stops after it.
apiVersion: v1
kind: ConfigMap
metadata: {name: outbox-relay}
data:
  relay.yaml: |
    database:
      url: postgresql://relay@postgres/shop
      password_file: /secrets/database-password
    kafka:
      bootstrap.servers: kafka:9092
    routes:
      - queue: orders
    http: 0.0.0.0:9464
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: shop}
spec:
  replicas: 3  # their relays share the work
  selector:
    matchLabels: {app: shop}
  template:
    metadata:
      labels: {app: shop}
    spec:
      containers:
        - {name: shop, image: "your-registry/shop"}
      initContainers:
        - name: relay
          image: your-registry/outbox-relay  # built from the Dockerfile
          restartPolicy: Always
          args: [run, --config, /config/relay.yaml, --log-format, json]
          ports:
            - {name: metrics, containerPort: 9464}
          # No readiness probe: /readyz fails when Kafka is down, and that would take the application out of service.
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            initialDelaySeconds: 10
          resources:
            requests: {cpu: 50m, memory: 128Mi}
            limits: {memory: 256Mi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
            - {name: secrets, mountPath: /secrets, readOnly: true}
      volumes:
        - {name: config, configMap: {name: outbox-relay}}
        - {name: secrets, secret: {secretName: outbox-relay}}
