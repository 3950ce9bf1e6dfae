# Workers and inboxes, as a Deployment of your application's own image. docs/workers.md has the options.
apiVersion: apps/v1
kind: Deployment
metadata: {name: shop-worker}
spec:
  replicas: 2
  selector:
    matchLabels: {app: shop-worker}
  template:
    metadata:
      labels: {app: shop-worker}
    spec:
      terminationGracePeriodSeconds: 60  # the stop timeout, and 10 s to give back what is unfinished
      containers:
        - name: worker
          image: your-registry/shop
          command: [relay, worker, "shop.jobs:worker", --http, "0.0.0.0:9465", --stop-timeout, 50s, --log-format, json]
          envFrom:
            - secretRef: {name: shop}  # whatever your module reads, such as DATABASE_URL or DJANGO_SETTINGS_MODULE
          ports:
            - {name: metrics, containerPort: 9465}
          startupProbe:  # the probe answers once your module has been imported
            httpGet: {path: /healthz, port: metrics}
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
