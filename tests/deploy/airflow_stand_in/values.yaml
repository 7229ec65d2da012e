airflowHome: /opt/airflow
defaultAirflowRepository: apache/airflow
defaultAirflowTag: latest
uid: 50000
env: []
useStandardNaming: false
data: {}
enableBuiltInSecretEnvVars: {AIRFLOW__DATABASE__SQL_ALCHEMY_CONN: true}
logs: {persistence: {enabled: false}}
networkPolicies: {enabled: false}
pgbouncer: {enabled: false}
scheduler: {}
triggerer:
  persistence: {enabled: true}
  keda: {enabled: false, minReplicaCount: 0}
