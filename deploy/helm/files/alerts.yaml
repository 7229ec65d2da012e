# Prometheus rules for ti-watchdog: a rule file as it stands, and the chart's PrometheusRule.
# A deployment is one (cluster, namespace, job). Its copies are merged with max, so each alert
# fires once. The chart narrows the `job` matcher of every selector to its own release.
# Mimir and Grafana Cloud take at most 20 rules in a group. Groups are evaluated at different
# moments, so an expression reads only what its own group records.
# Each runbook_url repeats one template: it ends in the alert's name, which a template cannot read.
groups:
  - name: ti-watchdog.losses
    interval: 30s
    rules:
      # A copy that has its state and has finished an audit, or with the audit off a poll.
      # Only its silence means "no loss".
      - record: instance:airflow_watchdog_informed:present
        expr: |
          airflow_watchdog_state_up{job=~".+"} == 1
          and ignoring (check, state) (
            airflow_watchdog_last_audit_timestamp_seconds{job=~".+"} > 0
            or (
              airflow_watchdog_check_state{job=~".+", check="audit", state="disabled"} == 1
              unless ignoring (check, state) airflow_watchdog_caught_up{job=~".+"} == 0
            )
          )

      # No copy is informed, but one was within the hour. Meanwhile the rules that count losses
      # repeat their own last value, so that a restart neither ends an alert nor starts it again.
      - record: job:airflow_watchdog_restarting:present
        expr: |
          max by (cluster, namespace, job) (
            max_over_time(instance:airflow_watchdog_informed:present{job=~".+"}[1h])
          )
          unless max by (cluster, namespace, job) (
            instance:airflow_watchdog_informed:present{job=~".+"}
          )

      # Lost work. A row that had finished lost only its record, and does not page.
      - record: dag:airflow_watchdog_open_losses:max
        expr: |
          max by (cluster, namespace, job, dag_id) (
            sum without (outcome) (
              airflow_watchdog_open_vanished_task_instances{
                job=~".+", confidence="confirmed", outcome!="record_only"
              }
            )
            or (
              dag:airflow_watchdog_open_losses:max{job=~".+"}
              and on (cluster, namespace, job) job:airflow_watchdog_restarting:present{job=~".+"}
            )
          )

      - record: dag_outcome:airflow_watchdog_open_losses:max
        expr: |
          max by (cluster, namespace, job, dag_id, outcome) (
            airflow_watchdog_open_vanished_task_instances{job=~".+", confidence="confirmed"}
            or (
              dag_outcome:airflow_watchdog_open_losses:max{job=~".+"}
              and on (cluster, namespace, job) job:airflow_watchdog_restarting:present{job=~".+"}
            )
          )

      # The open losses of a DAG that has just lost another row: their number rose, or it stayed
      # level because one ended as another began, which shows in the time of the newest.
      - record: dag:airflow_watchdog_open_losses:after_further_loss
        expr: |
          dag:airflow_watchdog_open_losses:max{job=~".+"}
          and on (cluster, namespace, job, dag_id) (
            dag:airflow_watchdog_open_losses:max{job=~".+"}
            > dag:airflow_watchdog_open_losses:max{job=~".+"} offset 1m
            or (
              airflow_watchdog_dag_last_vanished_timestamp_seconds{job=~".+"}
              > airflow_watchdog_dag_last_vanished_timestamp_seconds{job=~".+"} offset 1m
              and ignoring (dag_id) instance:airflow_watchdog_informed:present{job=~".+"} offset 1m
            )
          )

      - record: job:airflow_watchdog_open_losses:max
        expr: |
          max by (cluster, namespace, job) (
            sum without (dag_id, outcome) (
              airflow_watchdog_open_vanished_task_instances{
                job=~".+", confidence="confirmed", outcome!="record_only"
              }
            )
            or (
              job:airflow_watchdog_open_losses:max{job=~".+"}
              and job:airflow_watchdog_restarting:present{job=~".+"}
            )
          )

      # The gauge counts past metrics.max_label_values.
      - record: job:airflow_watchdog_damaged_dags:max
        expr: |
          max by (cluster, namespace, job) (
            airflow_watchdog_damaged_dags{job=~".+"}
            or (
              job:airflow_watchdog_damaged_dags:max{job=~".+"}
              and job:airflow_watchdog_restarting:present{job=~".+"}
            )
          )

      - record: job:airflow_watchdog_damaged_runs:max
        expr: |
          max by (cluster, namespace, job) (
            airflow_watchdog_damaged_runs{job=~".+"}
            or (
              job:airflow_watchdog_damaged_runs:max{job=~".+"}
              and job:airflow_watchdog_restarting:present{job=~".+"}
            )
          )

      # A storm lasts until its last loss is dealt with, so that those few do not page one by one.
      - record: job:airflow_watchdog_storm:present
        expr: |
          group by (cluster, namespace, job) (
            job:airflow_watchdog_damaged_dags:max{job=~".+"} >= 5
            or job:airflow_watchdog_damaged_runs:max{job=~".+"} >= 20
            or (
              job:airflow_watchdog_storm:present{job=~".+"}
              and on (cluster, namespace, job) dag:airflow_watchdog_open_losses:max{job=~".+"}
            )
          )

      # As after_further_loss, but in any DAG, and for a first loss too.
      - record: job:airflow_watchdog_new_loss:present
        expr: |
          group by (cluster, namespace, job) (
            (
              job:airflow_watchdog_open_losses:max{job=~".+"}
              unless job:airflow_watchdog_open_losses:max{job=~".+"}
              <= job:airflow_watchdog_open_losses:max{job=~".+"} offset 1m
            )
            or (
              max without (dag_id) (airflow_watchdog_dag_last_vanished_timestamp_seconds{job=~".+"})
              > max without (dag_id) (
                airflow_watchdog_dag_last_vanished_timestamp_seconds{job=~".+"} offset 1m
              )
              and instance:airflow_watchdog_informed:present{job=~".+"} offset 1m
            )
          )

      # When the latest wave of losses began. A loss begins a wave if it is the first for a quarter
      # of an hour, or if the latest wave is an hour old.
      - record: job:airflow_watchdog_latest_wave:time
        expr: |
          (
            floor(job:airflow_watchdog_new_loss:present{job=~".+"} * time())
            unless (
              count_over_time(job:airflow_watchdog_new_loss:present{job=~".+"}[15m]) > 1
              and job:airflow_watchdog_latest_wave:time{job=~".+"} > time() - 3600
            )
          )
          or (
            job:airflow_watchdog_latest_wave:time{job=~".+"}
            and job:airflow_watchdog_open_losses:max{job=~".+"}
          )

      - record: job:airflow_watchdog_first_wave:time
        expr: |
          (
            job:airflow_watchdog_first_wave:time{job=~".+"}
            and job:airflow_watchdog_latest_wave:time{job=~".+"}
          )
          or job:airflow_watchdog_latest_wave:time{job=~".+"}

      # For the annotation `deployment`, which must also name a watchdog that is absent.
      - record: job:airflow_watchdog_deployment:info
        expr: |
          group by (cluster, namespace, job, deployment) (
            airflow_watchdog_deployment_info{job=~".+"}
            or on (cluster, namespace, job)
            last_over_time(airflow_watchdog_deployment_info{job=~".+"}[1d])
          )

      # It stands for the alerts of single DAGs, so it starts before them and ends a minute after.
      - alert: AirflowLossStorm
        expr: max_over_time(job:airflow_watchdog_storm:present{job=~".+"}[1m])
        labels:
          severity: critical
        annotations:
          summary: Airflow has lost many task instances.
          description: &counts >-
            {{ $of := printf "cluster=%q, namespace=%q, job=%q" $labels.cluster $labels.namespace $labels.job -}}
            {{ printf "sum(job:airflow_watchdog_open_losses:max{%s}) or vector(0)" $of | query | first | value }}
            task instance(s) are lost
            {{- range printf "job:airflow_watchdog_damaged_runs:max{%s}" $of | query }} from {{ .Value }} run(s){{ end }}
            {{- range printf "job:airflow_watchdog_damaged_dags:max{%s}" $of | query }} in {{ .Value }} DAG(s){{ end }}.
            {{- range printf "sum(dag_outcome:airflow_watchdog_open_losses:max{%s, outcome='silent_success'})" $of | query }}
            {{ .Value }} of them are in runs that Airflow shows as successful.{{ end }}
            {{- range printf "sum(dag_outcome:airflow_watchdog_open_losses:max{%s, outcome='stranded'})" $of | query }}
            {{ .Value }} are in runs that can never end.{{ end }}
            Run `ti-watchdog recover`, which changes nothing, to see the damaged runs and a plan
            for each.
          deployment: &deployment >-
            {{ $name := $labels.job -}}
            {{ range printf "job:airflow_watchdog_deployment:info{cluster=%q, namespace=%q, job=%q, deployment!=''}" $labels.cluster $labels.namespace $labels.job | query -}}
            {{ $name = .Labels.deployment }}{{ end }}{{ $name }}
          runbook_url: >-
            {{ range printf "job:airflow_watchdog_runbooks:info{cluster=%q, namespace=%q, job=%q}" $labels.cluster $labels.namespace $labels.job | query -}}
            {{ .Labels.url }}{{ else }}docs/runbooks.md{{ end }}#airflowlossstorm

      # The label makes each wave a new alert, also while a storm holds back those of single DAGs.
      - alert: AirflowNewWaveOfLosses
        expr: |
          count_values by (cluster, namespace, job) (
            "wave",
            (
              job:airflow_watchdog_latest_wave:time{job=~".+"}
              > job:airflow_watchdog_first_wave:time{job=~".+"}
            ) > time() - 3600
          )
        labels:
          severity: critical
        annotations:
          summary: Airflow has lost more task instances, while earlier losses are open.
          description: *counts
          deployment: *deployment
          runbook_url: >-
            {{ range printf "job:airflow_watchdog_runbooks:info{cluster=%q, namespace=%q, job=%q}" $labels.cluster $labels.namespace $labels.job | query -}}
            {{ .Labels.url }}{{ else }}docs/runbooks.md{{ end }}#airflownewwaveoflosses

      # A command names the DAG only if a shell takes that name as it is, and never `__other__`.
      - alert: AirflowTaskInstanceVanished
        expr: dag:airflow_watchdog_open_losses:max{job=~".+"} > 0
        labels:
          severity: critical
        annotations:
          summary: DAG {{ $labels.dag_id }} has lost a task instance.
          description: >-
            {{ $value }} task instance(s) of {{ $labels.dag_id }} vanished from Airflow's database.
            Airflow will not report it.
            Run `ti-watchdog incidents list --kind vanished --status open
            {{- if match "^[[:alnum:]][[:word:].-]*$" $labels.dag_id }} --dag {{ $labels.dag_id }}{{ end }}`
            to see what is lost.
          deployment: *deployment
          runbook_url: >-
            {{ range printf "job:airflow_watchdog_runbooks:info{cluster=%q, namespace=%q, job=%q}" $labels.cluster $labels.namespace $labels.job | query -}}
            {{ .Labels.url }}{{ else }}docs/runbooks.md{{ end }}#airflowtaskinstancevanished

      # Alertmanager says nothing when a firing alert's value changes, so the number is a label.
      - alert: AirflowTaskInstanceVanishedAgain
        expr: |
          count_values by (cluster, namespace, job, dag_id) (
            "open_losses",
            max_over_time(dag:airflow_watchdog_open_losses:after_further_loss{job=~".+"}[10m])
          )
          and on (cluster, namespace, job, dag_id) dag:airflow_watchdog_open_losses:max{job=~".+"}
        labels:
          severity: critical
        annotations:
          summary: DAG {{ $labels.dag_id }} has lost another task instance.
          description: >-
            {{ $labels.dag_id }} lost a further task instance while an earlier loss was open,
            which made {{ $labels.open_losses }}.
            Run `ti-watchdog incidents list --kind vanished --since 30m
            {{- if match "^[[:alnum:]][[:word:].-]*$" $labels.dag_id }} --dag {{ $labels.dag_id }}{{ end }}`
            to see the new losses.
          deployment: *deployment
          runbook_url: >-
            {{ range printf "job:airflow_watchdog_runbooks:info{cluster=%q, namespace=%q, job=%q}" $labels.cluster $labels.namespace $labels.job | query -}}
            {{ .Labels.url }}{{ else }}docs/runbooks.md{{ end }}#airflowtaskinstancevanishedagain

      - alert: AirflowRunSucceededWithLostWork
        expr: dag_outcome:airflow_watchdog_open_losses:max{job=~".+", outcome="silent_success"} > 0
        labels:
          severity: critical
        annotations:
          summary: A green run of {{ $labels.dag_id }} did not do all its work.
          description: >-
            {{ $value }} lost task instance(s) of {{ $labels.dag_id }} belong to runs that Airflow
            shows as successful. Whatever reads their output may be wrong.
            Run `ti-watchdog incidents list --kind vanished --status open
            {{- if match "^[[:alnum:]][[:word:].-]*$" $labels.dag_id }} --dag {{ $labels.dag_id }}{{ end }}`
            to find the runs.
          deployment: *deployment
          runbook_url: >-
            {{ range printf "job:airflow_watchdog_runbooks:info{cluster=%q, namespace=%q, job=%q}" $labels.cluster $labels.namespace $labels.job | query -}}
            {{ .Labels.url }}{{ else }}docs/runbooks.md{{ end }}#airflowrunsucceededwithlostwork

      - alert: AirflowRunCanNeverEnd
        expr: dag_outcome:airflow_watchdog_open_losses:max{job=~".+", outcome="stranded"} > 0
        labels:
          severity: warning
        annotations:
          summary: A run of {{ $labels.dag_id }} can never end.
          description: >-
            A run of {{ $labels.dag_id }} waits for a task instance that is gone, and holds a
            max_active_runs slot until someone steps in.
            Run `ti-watchdog incidents list --kind vanished --status open
            {{- if match "^[[:alnum:]][[:word:].-]*$" $labels.dag_id }} --dag {{ $labels.dag_id }}{{ end }}`
            to find the run, and do not mark it failed.
          deployment: *deployment
          runbook_url: >-
            {{ range printf "job:airflow_watchdog_runbooks:info{cluster=%q, namespace=%q, job=%q}" $labels.cluster $labels.namespace $labels.job | query -}}
            {{ .Labels.url }}{{ else }}docs/runbooks.md{{ end }}#airflowruncanneverend

      - alert: AirflowTaskRecordLost
        expr: dag_outcome:airflow_watchdog_open_losses:max{job=~".+", outcome="record_only"} > 0
        labels:
          severity: warning
        annotations:
          summary: DAG {{ $labels.dag_id }} has lost the record of a finished task.
          description: >-
            {{ $value }} task instance(s) of {{ $labels.dag_id }} were deleted after they had
            finished. No work is lost, and nothing needs to run again.
            Run `ti-watchdog incidents list --kind vanished --status open
            {{- if match "^[[:alnum:]][[:word:].-]*$" $labels.dag_id }} --dag {{ $labels.dag_id }}{{ end }}`
            to see which.
          deployment: *deployment
          runbook_url: >-
            {{ range printf "job:airflow_watchdog_runbooks:info{cluster=%q, namespace=%q, job=%q}" $labels.cluster $labels.namespace $labels.job | query -}}
            {{ .Labels.url }}{{ else }}docs/runbooks.md{{ end }}#airflowtaskrecordlost

  - name: ti-watchdog.work
    interval: 30s
    rules:
      # As informed:present. That may be half a minute old here, which is too late for a restart.
      - record: instance:airflow_watchdog_informed:present_for_work
        expr: |
          airflow_watchdog_state_up{job=~".+"} == 1
          and ignoring (check, state) (
            airflow_watchdog_last_audit_timestamp_seconds{job=~".+"} > 0
            or (
              airflow_watchdog_check_state{job=~".+", check="audit", state="disabled"} == 1
              unless ignoring (check, state) airflow_watchdog_caught_up{job=~".+"} == 0
            )
          )

      - record: dag_work:airflow_watchdog_unsettled:max
        expr: |
          max by (cluster, namespace, job, dag_id, work) (
            airflow_watchdog_unsettled_task_instances{job=~".+"}
            or (
              dag_work:airflow_watchdog_unsettled:max{job=~".+"}
              and on (cluster, namespace, job)
              max_over_time(instance:airflow_watchdog_informed:present_for_work{job=~".+"}[1h])
              unless on (cluster, namespace, job)
              instance:airflow_watchdog_informed:present_for_work{job=~".+"}
            )
          )

      # The pause lets a recovery that restores a row and then clears its children finish.
      - alert: AirflowLostWorkNotRedone
        expr: |
          dag_work:airflow_watchdog_unsettled:max{
            job=~".+", work=~"failed|children_not_rerun|stalled"
          } > 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: A lost row of {{ $labels.dag_id }} is back, but its work is not done.
          description: >-
            {{ $value }} task instance(s) of {{ $labels.dag_id }} came back, and their work is
            {{ $labels.work }}.
            Run `ti-watchdog incidents list --work failed,children_not_rerun,stalled
            {{- if match "^[[:alnum:]][[:word:].-]*$" $labels.dag_id }} --dag {{ $labels.dag_id }}{{ end }}`
            to see which.
          deployment: *deployment
          runbook_url: >-
            {{ range printf "job:airflow_watchdog_runbooks:info{cluster=%q, namespace=%q, job=%q}" $labels.cluster $labels.namespace $labels.job | query -}}
            {{ .Labels.url }}{{ else }}docs/runbooks.md{{ end }}#airflowlostworknotredone

      # The window bridges a restart that loses the state, after which the runs are found anew.
      - alert: AirflowRunIncomplete
        expr: |
          max by (cluster, namespace, job, cause) (
            max_over_time(airflow_watchdog_incomplete_runs{job=~".+"}[5m])
          ) > 0
        labels:
          severity: warning
        annotations:
          summary: Runs are green without their work, red with no failed task, or can never end.
          description: >-
            {{ $value }} run(s) are incomplete, with the cause {{ $labels.cause }}.
            Run `ti-watchdog incidents list --kind incomplete --status open` to see which.
          deployment: *deployment
          runbook_url: >-
            {{ range printf "job:airflow_watchdog_runbooks:info{cluster=%q, namespace=%q, job=%q}" $labels.cluster $labels.namespace $labels.job | query -}}
            {{ .Labels.url }}{{ else }}docs/runbooks.md{{ end }}#airflowrunincomplete

  - name: ti-watchdog.health
    interval: 30s
    rules:
      # For the annotation `runbook_url`: the page at the setting http.external_url, or else where a
      # copy is scraped. A whole address that is put in place of the page stands alone.
      - record: job:airflow_watchdog_runbooks:info
        expr: |
          group by (cluster, namespace, job, url) (label_replace(label_replace(
            topk by (cluster, namespace, job) (1,
              airflow_watchdog_external_url_info{job=~".+"}
              or on (cluster, namespace, job) label_replace(
                airflow_watchdog_build_info{job=~".+"}, "url", "http://$1", "instance", "(.+)"
              )
            ),
            "url", "$1/docs/runbooks.md", "url", "(.+)"), "url", "$1", "url", ".+/(https?://.+)"
          ))
          or on (cluster, namespace, job) job:airflow_watchdog_runbooks:info{job=~".+"}
          and on (cluster, namespace, job)
          last_over_time(airflow_watchdog_build_info{job=~".+"}[1d])

      # The grace periods stand in for `for`. The window outlasts them, to bridge a restart.
      - alert: AirflowDeferredTasksStranded
        expr: |
          max by (cluster, namespace, job, cause) (
            max_over_time(airflow_watchdog_orphaned_triggers{
              job=~".+",
              cause=~"dangling_trigger_id|deferred_without_trigger|unowned_trigger|overdue_timeout|no_dag_version|task_not_in_dag_version"
            }[5m])
          ) > 0
        labels:
          severity: warning
        annotations:
          summary: Deferred tasks are waiting for something that will not come.
          description: >-
            {{ $value }} orphan(s) of cause {{ $labels.cause }} outlasted their grace period.
            Run `ti-watchdog incidents list --kind orphaned --status open` to see the tasks.
          deployment: *deployment
          runbook_url: >-
            {{ range printf "job:airflow_watchdog_runbooks:info{cluster=%q, namespace=%q, job=%q}" $labels.cluster $labels.namespace $labels.job | query -}}
            {{ .Labels.url }}{{ else }}docs/runbooks.md{{ end }}#airflowdeferredtasksstranded

      # The window outlasts the grace period and two parses, to bridge a restart that loses the state.
      - alert: AirflowAssetWatcherWithoutTrigger
        expr: |
          max by (cluster, namespace, job) (
            max_over_time(airflow_watchdog_orphaned_triggers{
              job=~".+", cause="watcher_without_trigger"
            }[10m])
          ) > 0
        labels:
          severity: warning
        annotations:
          summary: An asset watcher has no trigger, so its events start no DAG.
          description: >-
            {{ $value }} watcher(s) of unpaused DAGs have no trigger.
            Run `ti-watchdog incidents list --group watcher_without_trigger --status open` to see
            the DAGs.
          deployment: *deployment
          runbook_url: >-
            {{ range printf "job:airflow_watchdog_runbooks:info{cluster=%q, namespace=%q, job=%q}" $labels.cluster $labels.namespace $labels.job | query -}}
            {{ .Labels.url }}{{ else }}docs/runbooks.md{{ end }}#airflowassetwatcherwithouttrigger

      # The window bridges a restart that loses the state, after which the stall is found anew.
      - alert: AirflowTriggererStalled
        expr: |
          max by (cluster, namespace, job) (
            max_over_time(airflow_watchdog_stalled_triggerers{job=~".+"}[5m])
          ) > 0
        labels:
          severity: warning
        annotations:
          summary: A triggerer sends heartbeats, but its deferrals have stopped ending.
          description: >-
            {{ $value }} triggerer(s) hold deferrals that have waited far longer than usual.
            Run `ti-watchdog incidents list --group stalled_triggerer --status open` to see which
            triggerer.
          deployment: *deployment
          runbook_url: >-
            {{ range printf "job:airflow_watchdog_runbooks:info{cluster=%q, namespace=%q, job=%q}" $labels.cluster $labels.namespace $labels.job | query -}}
            {{ .Labels.url }}{{ else }}docs/runbooks.md{{ end }}#airflowtriggererstalled

      - alert: AirflowLongLockWait
        expr: |
          max by (cluster, namespace, job) (
            max_over_time(airflow_watchdog_oldest_lock_wait_seconds{job=~".+"}[5m])
          ) > 20
        labels:
          severity: warning
        annotations:
          summary: Airflow is waiting on a database lock.
          description: >-
            A transaction waited {{ $value | humanizeDuration }} for a lock on Airflow's tables.
            Search the watchdog's log for `lock_wait`.
          deployment: *deployment
          runbook_url: >-
            {{ range printf "job:airflow_watchdog_runbooks:info{cluster=%q, namespace=%q, job=%q}" $labels.cluster $labels.namespace $labels.job | query -}}
            {{ .Labels.url }}{{ else }}docs/runbooks.md{{ end }}#airflowlonglockwait

      # Summed first, so that the first deadlock of a new signature shows as a rise.
      # Those with no report count too: nothing says that they were in another schema.
      # PostgreSQL counts by database, so there the alert takes the server's own count.
      - record: instance:airflow_watchdog_deadlocks:total
        expr: |
          (
            label_replace(
              airflow_watchdog_postgresql_deadlocks_total{job=~".+"}, "counted_by", "server", "", ""
            )
            or ignoring (counted_by) (
              sum without (table, signature) (airflow_watchdog_deadlock_reports_total{job=~".+"})
              + airflow_watchdog_uncaptured_deadlocks_total{job=~".+"}
            )
          )
          unless ignoring (counted_by, check, state)
          airflow_watchdog_check_state{job=~".+", check="deadlocks", state=~"failing|disabled"} == 1

      - record: job:airflow_watchdog_deadlocks:max
        expr: |
          max by (cluster, namespace, job, counted_by) (
            instance:airflow_watchdog_deadlocks:total{job=~".+"}
          )

      # Since the last evaluation, as increase() would extrapolate and lose count with each new pod.
      # It is the rise of the highest copy that went on counting. If none did, it is the rise from
      # where one left off, or else from zero.
      - record: job:airflow_watchdog_deadlocks:new
        expr: |
          max by (cluster, namespace, job, counted_by) (
            instance:airflow_watchdog_deadlocks:total{job=~".+"}
            >= instance:airflow_watchdog_deadlocks:total{job=~".+"} offset 1ms
          )
          - max by (cluster, namespace, job, counted_by) (
            instance:airflow_watchdog_deadlocks:total{job=~".+"} offset 1ms
            <= instance:airflow_watchdog_deadlocks:total{job=~".+"}
          )
          or job:airflow_watchdog_deadlocks:max{job=~".+"}
          - max by (cluster, namespace, job, counted_by) (
            last_over_time(instance:airflow_watchdog_deadlocks:total{job=~".+"}[15m] offset 1ms)
            <= on (cluster, namespace, job, counted_by) group_left ()
            job:airflow_watchdog_deadlocks:max{job=~".+"}
          )
          or job:airflow_watchdog_deadlocks:max{job=~".+"}
          and last_over_time(job:airflow_watchdog_deadlocks:max{job=~".+"}[15m] offset 1ms)

      - alert: AirflowDeadlockRateHigh
        expr: |
          max by (cluster, namespace, job) (
            sum_over_time(job:airflow_watchdog_deadlocks:new{job=~".+"}[15m])
          ) >= 3
        labels:
          severity: warning
        annotations:
          summary: Airflow's database keeps deadlocking.
          description: >-
            {{ $value }} deadlocks in 15 minutes. Each can end a scheduler or a triggerer.
            Run `ti-watchdog incidents list --kind deadlock --since 1h` to see them.
          deployment: *deployment
          runbook_url: >-
            {{ range printf "job:airflow_watchdog_runbooks:info{cluster=%q, namespace=%q, job=%q}" $labels.cluster $labels.namespace $labels.job | query -}}
            {{ .Labels.url }}{{ else }}docs/runbooks.md{{ end }}#airflowdeadlockratehigh

      # Only where rows can be lost: the guard says that it stays out, or a process is seen to have
      # lost it.
      - alert: AirflowGuardDropped
        expr: |
          max by (cluster, namespace, job, reason) (
            last_over_time(airflow_watchdog_guard_stays_out{job=~".+"}[2m])
          ) == 1
          and on (cluster, namespace, job)
          airflow_watchdog_exposure{job=~".+", fault="trigger_cascade", exposed!="no"} == 1
          or on (cluster, namespace, job)
          max by (cluster, namespace, job, process) (
            last_over_time(airflow_watchdog_guard_active{job=~".+"}[2m])
          ) == 0
          and max by (cluster, namespace, job, process) (
            max_over_time(airflow_watchdog_guard_active{job=~".+"}[1d])
          ) == 1
          and on (cluster, namespace, job)
          airflow_watchdog_exposure{job=~".+", fault="trigger_cascade", exposed="yes"} == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ if $labels.reason }}The guard is installed, but changes nothing.{{ else }}Airflow's
            {{ $labels.process }} no longer has the guard.{{ end }}
          description: >-
            {{ if eq $labels.reason "unknown_code" }}The guard stays out because it does not know
            the code of this Airflow's trigger clean-up.{{ else if eq $labels.reason "old_server"
            }}The guard stays out because the server
            has no SKIP LOCKED.{{ else if $labels.reason }}The guard stays out because it failed as
            it loaded.{{ else }}The {{ $labels.process }} ran the guard within the last day, and now
            runs Airflow's own trigger clean-up.{{ end }} Task instances can be lost again.
            Run `ti-watchdog doctor` to see which process lacks the guard.
          deployment: *deployment
          runbook_url: >-
            {{ range printf "job:airflow_watchdog_runbooks:info{cluster=%q, namespace=%q, job=%q}" $labels.cluster $labels.namespace $labels.job | query -}}
            {{ .Labels.url }}{{ else }}docs/runbooks.md{{ end }}#airflowguarddropped

      # One copy that sees is enough. A check that is off, unsupported or unpermitted is not blind.
      - alert: AirflowWatchdogBlind
        expr: |
          time() - max by (cluster, namespace, job, check) (
            max_over_time(airflow_watchdog_check_last_success_timestamp_seconds{job=~".+"}[5m])
          ) > 120
          and max by (cluster, namespace, job, check) (
            last_over_time(airflow_watchdog_check_state{job=~".+", state="failing"}[5m])
          ) == 1
        for: 3m
        labels:
          severity: '{{ if eq $labels.check "vanished" }}critical{{ else }}warning{{ end }}'
        annotations:
          summary: The watchdog's {{ $labels.check }} check is blind.
          description: >-
            No copy has completed the {{ $labels.check }} check for five minutes, so its other
            alerts cannot fire.
            Search the watchdog's log for `check_failing`, which names the cause.
          deployment: *deployment
          runbook_url: >-
            {{ range printf "job:airflow_watchdog_runbooks:info{cluster=%q, namespace=%q, job=%q}" $labels.cluster $labels.namespace $labels.job | query -}}
            {{ .Labels.url }}{{ else }}docs/runbooks.md{{ end }}#airflowwatchdogblind

      # One copy that has judged every run is enough.
      - alert: AirflowRunNotJudged
        expr: |
          min by (cluster, namespace, job) (
            airflow_watchdog_longest_verdict_wait_seconds{job=~".+"}
          ) > 300
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: The watchdog cannot judge a DAG run.
          description: >-
            A run has waited over five minutes for its verdict, so a loss in it would raise no
            alert. Other runs are still watched.
            Search the watchdog's log for `run_not_judged`, which names the run and the limit.
          deployment: *deployment
          runbook_url: >-
            {{ range printf "job:airflow_watchdog_runbooks:info{cluster=%q, namespace=%q, job=%q}" $labels.cluster $labels.namespace $labels.job | query -}}
            {{ .Labels.url }}{{ else }}docs/runbooks.md{{ end }}#airflowrunnotjudged

      # Deadlocks are left out: many accounts rightly lack the grant that they need.
      - alert: AirflowWatchdogCheckCannotRun
        expr: |
          max by (cluster, namespace, job, check, state) (
            last_over_time(airflow_watchdog_check_state{
              job=~".+", check!="deadlocks", state=~"unpermitted|unsupported"
            }[5m])
          ) == 1
          unless on (cluster, namespace, job, check)
          airflow_watchdog_check_state{job=~".+", state="ok"} == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The watchdog's {{ $labels.check }} check is {{ $labels.state }}.
          description: >-
            The check cannot see a table that it needs.
            Run `ti-watchdog doctor`, which names the table and prints the `GRANT`.
          deployment: *deployment
          runbook_url: >-
            {{ range printf "job:airflow_watchdog_runbooks:info{cluster=%q, namespace=%q, job=%q}" $labels.cluster $labels.namespace $labels.job | query -}}
            {{ .Labels.url }}{{ else }}docs/runbooks.md{{ end }}#airflowwatchdogcheckcannotrun

      - alert: AirflowWatchdogExportStuck
        expr: |
          max by (cluster, namespace, job, sink) (airflow_watchdog_undelivered_changes{job=~".+"}) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: The watchdog cannot deliver incidents to {{ $labels.sink }}.
          description: >-
            {{ $value }} change(s) wait in the store, and are sent when it answers.
            Search the watchdog's log for `delivery_failed`, which names the sink and the error.
          deployment: *deployment
          runbook_url: >-
            {{ range printf "job:airflow_watchdog_runbooks:info{cluster=%q, namespace=%q, job=%q}" $labels.cluster $labels.namespace $labels.job | query -}}
            {{ .Labels.url }}{{ else }}docs/runbooks.md{{ end }}#airflowwatchdogexportstuck

      # By its time and not by the counter, whose first rise can come before the first scrape.
      - alert: AirflowWatchdogMessageDropped
        expr: |
          max by (cluster, namespace, job, sink) (
            max_over_time(airflow_watchdog_last_dropped_message_timestamp_seconds{job=~".+"}[1h]) > 0
          ) > time() - 3600
        labels:
          severity: warning
        annotations:
          summary: The watchdog has given up a message that {{ $labels.sink }} refused.
          description: >-
            Whoever relies on {{ $labels.sink }} has not heard of its incidents.
            Find the `delivery_refused` line with `"result": "dropped"` in the watchdog's log.
          deployment: *deployment
          runbook_url: >-
            {{ range printf "job:airflow_watchdog_runbooks:info{cluster=%q, namespace=%q, job=%q}" $labels.cluster $labels.namespace $labels.job | query -}}
            {{ .Labels.url }}{{ else }}docs/runbooks.md{{ end }}#airflowwatchdogmessagedropped

      # A deployment that was there within a day, or else none at all.
      - alert: AirflowWatchdogAbsent
        expr: |
          (
            max by (cluster, namespace, job) (max_over_time(airflow_watchdog_build_info{job=~".+"}[1d]))
            unless max by (cluster, namespace, job) (airflow_watchdog_build_info{job=~".+"})
          )
          or on () absent(airflow_watchdog_build_info{job=~".+"})
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: No watchdog is being scraped.
          description: >-
            Nothing is watching this Airflow for lost task instances.
            Look at the target on Prometheus's Targets page, then at the container's log.
          deployment: *deployment
          runbook_url: >-
            {{ range printf "job:airflow_watchdog_runbooks:info{cluster=%q, namespace=%q, job=%q}" $labels.cluster $labels.namespace $labels.job | query -}}
            {{ .Labels.url }}{{ else }}docs/runbooks.md{{ end }}#airflowwatchdogabsent
