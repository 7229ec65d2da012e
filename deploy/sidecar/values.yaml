# Adds ti-watchdog to the triggerer pod of the official Airflow chart:
#
#   helm upgrade airflow apache-airflow/airflow -n airflow --version CHART_VERSION \
#     -f YOUR_VALUES.yaml -f deploy/sidecar/values.yaml
#
# CHART_VERSION is the one that runs now, from `helm list -n airflow`. Without it Helm takes the
# newest chart, which can upgrade Airflow and migrate its database.
#
# Helm replaces lists. If your values set these two, copy the entries into yours instead.
triggerer:
  extraContainers:
    - name: ti-watchdog
      # Build the Dockerfile and put your registry here. An image that cannot be pulled does
      # keep the pod unready.
      image: ti-watchdog:0.1.0
      # A pod is ready only while all its containers are. So this one has no probes, and stays
      # up when the watchdog exits, on a bad setting say. AirflowWatchdogAbsent reports that.
      command:
        - sh
        - -c
        - |
          trap 'kill $child; wait $child; exit 0' TERM
          while true; do
            ti-watchdog run & child=$!; wait $child
            sleep 30 & child=$!; wait $child
          done
      env:
        - name: AIRFLOW__DATABASE__SQL_ALCHEMY_CONN
          valueFrom:
            secretKeyRef:
              name: '{{ include "airflow_metadata_secret" . }}'
              key: connection
              optional: true
        # The better way: a read-only account, which is used as soon as this Secret exists.
        - name: TI_WATCHDOG__DATABASE__URL
          valueFrom:
            secretKeyRef:
              name: ti-watchdog-database
              key: connection
              optional: true
      # Further settings, as TI_WATCHDOG__SECTION__KEY.
      envFrom:
        - configMapRef: {name: ti-watchdog-settings, optional: true}
        - secretRef: {name: ti-watchdog-settings, optional: true}
      ports:
        - name: ti-watchdog
          containerPort: 9742
      # Equal, so that a pod of the Guaranteed class stays in it.
      resources:
        requests: {cpu: 250m, memory: 512Mi}
        limits: {cpu: 250m, memory: 512Mi}
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
      volumeMounts:
        - name: ti-watchdog-state
          mountPath: /var/lib/ti-watchdog
  extraVolumes:
    # No sizeLimit: passing it would evict the triggerer. The retention settings bound the size.
    - name: ti-watchdog-state
      emptyDir: {}
    # The guard's, so that its values and these can be given together. Alone it is unused.
    - name: ti-guard
      configMap:
        name: '{{ .Release.Name }}-ti-guard'
        optional: true
