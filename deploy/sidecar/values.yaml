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
  # No template may stand here: charts before 1.14 would pass it on as it is.
  extraContainers:
    - name: ti-watchdog
      # Build the Dockerfile and put your registry here. An image that cannot be pulled does
      # keep the pod unready.
      image: ti-watchdog:0.2.0
      # A pod is ready only while all its containers are. So this one has no probes, and stays
      # up when the watchdog exits, on a bad setting say. AirflowWatchdogAbsent reports that.
      command:
        - sh
        - -c
        - |
          trap 'kill $child; wait $child; exit 0' TERM
          # The better way is a read-only account, which is used if its Secret exists at the start.
          url=/etc/ti-watchdog/own-connection
          [ -e $url ] || url=/etc/ti-watchdog/connection
          ln -sfT $url /var/lib/ti-watchdog/connection
          [ -e $url ] || env | grep -q '^TI_WATCHDOG__DATABASE__URL' ||
            echo "No Secret of Airflow's holds the database's URL: create ti-watchdog-database." >&2
          # The log groomer deletes only *.log files and empty folders, so it leaves the state.
          if [ -e /etc/ti-watchdog/has-own-volume ] && [ -w /mnt/triggerer-logs ]; then
            ln -sfT /mnt/triggerer-logs/.ti-watchdog /var/lib/ti-watchdog/state
          else
            echo "The triggerer has no volume of its own, so the state goes with the pod." >&2
          fi
          while true; do
            ti-watchdog run & child=$!; wait $child
            sleep 30 & child=$!; wait $child
          done
      env:
        - name: TI_WATCHDOG__STATE__DIR
          value: /var/lib/ti-watchdog/state
        # A file, so that a new password needs no restart. Any URL in the settings comes before it.
        - name: AIRFLOW__DATABASE__SQL_ALCHEMY_CONN_CMD
          value: cat /var/lib/ti-watchdog/connection
      # Further settings, as TI_WATCHDOG__SECTION__KEY.
      envFrom:
        - configMapRef: {name: ti-watchdog-settings, optional: true}
        - secretRef: {name: ti-watchdog-settings, optional: true}
      ports:
        - name: ti-watchdog
          containerPort: 9742
      # Equal, so that a pod of the Guaranteed class stays in it. The memory is for the largest run
      # that is judged, with `recover` beside the daemon: see docs/deploy.md.
      resources:
        requests: {cpu: 250m, memory: 1536Mi}
        limits: {cpu: 250m, memory: 1536Mi}
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
      volumeMounts:
        - name: ti-watchdog-state
          mountPath: /var/lib/ti-watchdog
        - name: ti-watchdog-url
          mountPath: /etc/ti-watchdog
          readOnly: true
        # Every triggerer has this volume. A subPath that cannot be made would keep it unready.
        - name: logs
          mountPath: /mnt/triggerer-logs
  extraVolumes:
    # Holds the state where the triggerer has no volume of its own.
    # No sizeLimit: passing it would evict the triggerer. The retention settings bound the size.
    - name: ti-watchdog-state
      emptyDir: {}
    # An older chart leaves the comment in the name, so Kubernetes refuses it and shows it.
    - name: 'ti-watchdog-url{{/* needs chart 1.10 or later */}}'
      projected:
        sources:
          # A file whose name tells the container what `logs` is. One that all of Airflow shares is
          # on a network, where SQLite is not safe, and every task could write to it.
          - downwardAPI:
              items:
                - fieldRef: {fieldPath: metadata.name}
                  path: |-
                    {{ if and .Values.triggerer.persistence.enabled
                      (not .Values.logs.persistence.enabled) }}has{{ else }}no{{ end }}-own-volume
          - secret:
              optional: true
              items: [{key: connection, path: connection}]
              # Airflow's Secret, unless that is a placeholder. Also stops Helm where the sidecar
              # would be absent or blind. `lookup` finds nothing without a cluster.
              name: |-
                {{ $airflows := include "airflow_metadata_secret" . -}}
                {{ $isUsed := .Values.enableBuiltInSecretEnvVars.AIRFLOW__DATABASE__SQL_ALCHEMY_CONN -}}
                {{ $isReal := or $isUsed .Values.data.metadataSecretName -}}
                {{ $keda := .Values.triggerer.keda | default dict -}}
                {{ $here := .Release.Namespace -}}
                {{ range .Values.triggerer.extraContainers }}{{ if eq .name "ti-watchdog" -}}
                  {{ if and $keda.enabled (not $keda.minReplicaCount) -}}
                    {{ fail (print "KEDA would stop the triggerer, and ti-watchdog with it. "
                      "Set triggerer.keda.minReplicaCount to 1, or use ti-watchdog's own chart.") -}}
                  {{ end -}}
                  {{ if not $isReal }}{{ if lookup "v1" "Secret" $here $airflows -}}
                    {{ if not (or (lookup "v1" "Secret" $here "ti-watchdog-database")
                      (lookup "v1" "Secret" $here "ti-watchdog-settings")
                      (lookup "v1" "ConfigMap" $here "ti-watchdog-settings")) -}}
                      {{ fail (print "Airflow does not take its database from the Secret " $airflows
                        ", so ti-watchdog cannot. Create the Secret ti-watchdog-database first.") -}}
                    {{ end -}}
                  {{ end }}{{ end -}}
                {{ end }}{{ end -}}
                {{ if $isReal }}{{ $airflows }}{{ else }}ti-watchdog-database{{ end }}
          - secret:
              name: ti-watchdog-database
              optional: true
              items: [{key: connection, path: own-connection}]
    # The guard's, so that its values and these can be given together. Alone it is unused.
    - name: ti-guard
      configMap:
        name: '{{ .Release.Name }}-ti-guard'
        optional: true
