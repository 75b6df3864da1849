# For `promtool test rules`. It makes the alerts fire that would take a running deployment too long.
rule_files: [../../configs/prometheus-alerts.yaml]
evaluation_interval: 15s
tests:
  - name: a move that nobody planned is reported for an hour, once for all nodes
    interval: 1m
    input_series:
      - series: geminga_failover_last_move_timestamp_seconds{cluster="b",instance="b-1",namespace="t/lost",from="a",to="b",stage="done",cause="automatic"}
        values: _x10 600x80
      - series: geminga_failover_last_move_timestamp_seconds{cluster="c",instance="c-1",namespace="t/lost",from="a",to="b",stage="done",cause="automatic"}
        values: _x10 600x80
      - series: geminga_failover_last_move_timestamp_seconds{cluster="b",instance="b-1",namespace="t/planned",from="a",to="b",stage="done",cause="planned"}
        values: _x10 600x80
    promql_expr_test:
      - {expr: ALERTS, eval_time: 9m, exp_samples: []}
      - expr: ALERTS
        eval_time: 11m
        exp_samples:
          - labels: ALERTS{alertname="GemingaUnplannedMove",alertstate="firing",severity="warning",namespace="t/lost",from="a",to="b",stage="done",cause="automatic"}
            value: 1
      - {expr: ALERTS, eval_time: 71m, exp_samples: []}

  - name: a hand-over, a lost majority and a silent home fire only if they last
    interval: 15s
    input_series:
      - {series: 'geminga_failover_clients_waiting{cluster="a",namespace="t/brief"}', values: 0 1 0x20}
      - {series: 'geminga_failover_clients_waiting{cluster="a",namespace="t/stuck"}', values: 0 1x20}
      - {series: 'geminga_failover_majority_lost{cluster="a",namespace="t/brief"}', values: 0 1 0x20}
      - {series: 'geminga_failover_majority_lost{cluster="a",namespace="t/alone"}', values: 0 1x20}
      - {series: 'geminga_failover_home_silent{cluster="a",namespace="t/brief"}', values: 0 1 0x20}
      - {series: 'geminga_failover_home_silent{cluster="a",namespace="t/homeless"}', values: 0 1x20}
      - {series: 'geminga_failover_unprotected{cluster="a",namespace="t/last"}', values: 0 1x20}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 30s, exp_samples: []}
      - expr: ALERTS
        eval_time: 2m
        exp_samples:
          - {labels: 'ALERTS{alertname="GemingaMoveStuck",alertstate="firing",severity="critical",namespace="t/stuck"}', value: 1}
          - {labels: 'ALERTS{alertname="GemingaMajorityLost",alertstate="firing",severity="critical",cluster="a",namespace="t/alone"}', value: 1}
          - {labels: 'ALERTS{alertname="GemingaHomeSilent",alertstate="firing",severity="critical",namespace="t/homeless"}', value: 1}
          - {labels: 'ALERTS{alertname="GemingaCannotFailOver",alertstate="firing",severity="warning",namespace="t/last"}', value: 1}
