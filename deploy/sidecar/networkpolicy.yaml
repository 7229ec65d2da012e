# Lets Prometheus reach the sidecars. Apply it only where the Airflow chart has
# networkPolicies.enabled: as a pod's only policy it would close the triggerer's log port.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ti-watchdog-sidecar
spec:
  podSelector:
    matchLabels:
      tier: airflow
      component: triggerer
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
      ports:
        - {protocol: TCP, port: ti-watchdog}
