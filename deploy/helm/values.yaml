deployment:
  # false installs only the alerts and the dashboard, for a watchdog that runs as a sidecar.
  enabled: true

# One copy is enough. Each further one keeps a state of its own, on a volume of its own.
replicaCount: 1

image:
  # No image is published: build the Dockerfile and push it to your registry.
  repository: ti-watchdog
  # Empty: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

fullnameOverride: ""

database:
  # The Secret that holds the database's URL. The default is the official Airflow chart's, for a
  # release named airflow. It is only a placeholder if Airflow gets its connection in another way.
  # A read-only account is better: see docs/deploy.md.
  existingSecret: airflow-metadata
  secretKey: connection
  tls:
    # disable, require, verify-ca or verify-full. Empty: as the URL says, or verify-full with a CA.
    mode: ""
    # A Secret with the files, and their keys in it. Leave a key empty to do without that file.
    existingSecret: ""
    caKey: ca.crt
    clientCertificateKey: ""
    clientPrivateKey: ""

http:
  # "::" in an IPv6 cluster.
  host: 0.0.0.0
  port: 9742
  # Without a token the incident pages and the API are refused. Metrics, probes and the runbooks
  # are open.
  token:
    existingSecret: ""
    secretKey: token

# Settings, as in config.example.yaml. They go in a ConfigMap, so pass secrets through extraEnv.
# Helm refuses a text that it would read as something else, such as 012345 or no: quote it.
config: {}

extraEnv: []
extraVolumes: []
extraVolumeMounts: []

# Off: incidents, acknowledgements and undelivered messages go with the pod.
persistence:
  enabled: true
  # For the first copy, in place of the claim that the chart would make.
  existingClaim: ""
  # Empty: the cluster's default. Without one the pod stays pending.
  storageClass: ""
  size: 2Gi

resources:
  requests:
    cpu: 50m
    memory: 128Mi
  limits:
    # For the largest run that is judged, with `recover` beside the daemon: see docs/deploy.md.
    memory: 1536Mi

livenessProbe:
  httpGet: {path: /healthz, port: http}
  initialDelaySeconds: 15
  periodSeconds: 20
  timeoutSeconds: 5
  failureThreshold: 3
readinessProbe:
  httpGet: {path: /readyz, port: http}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 3

# Where the platform assigns ids, as OpenShift does, set the three ids to null.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

serviceAccountName: ""
podAnnotations: {}
# Under the official Airflow chart's network policies, its PgBouncer admits only pods with
# {tier: airflow, release: NAME_OF_AIRFLOWS_RELEASE}.
podLabels: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}

service:
  type: ClusterIP
  port: 9742
  annotations: {}

serviceMonitor:
  enabled: false
  # What your Prometheus selects monitors by, such as release: kube-prometheus-stack.
  labels: {}
  interval: 30s

prometheusRule:
  enabled: false
  # What your Prometheus selects rules by.
  labels: {}
  # Label matchers for the series to alert on. Empty: this release's job if serviceMonitor is
  # enabled, else this namespace.
  scope: ""
  # Where your team reads the runbooks. The default is the watchdog's own page, at its setting
  # http.external_url, or else at its Service or a sidecar's pod.
  runbookUrl: docs/runbooks.md
  # Added to every alert, for routing.
  alertLabels: {}
  # Names of alerts to leave out.
  disabledAlerts: []

networkPolicy:
  enabled: false
  # Who may reach the HTTP port. Add your Prometheus if it runs in another namespace.
  ingressFrom:
    - podSelector: {}
  # Allowed besides DNS. The default is the ports of MySQL, PostgreSQL and PgBouncer; a webhook
  # needs a rule of its own, and so does Airflow's API if you run `recover --apply` in this pod.
  egress:
    - ports:
        - {protocol: TCP, port: 3306}
        - {protocol: TCP, port: 5432}
        - {protocol: TCP, port: 6432}
        - {protocol: TCP, port: 6543}

dashboard:
  enabled: false
  # What Grafana's dashboard sidecar selects ConfigMaps by.
  labels:
    grafana_dashboard: "1"
  annotations: {}
