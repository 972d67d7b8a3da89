# For `promtool test rules`. Only `failing` may raise alerts.
rule_files: [../../deploy/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'raspireader_pad_ready{instance="healthy"}', values: 1x400}
      - {series: 'raspireader_pad_ready{instance="failing"}', values: 0x400}
      - {series: 'raspireader_pad_verdicts_total{instance="healthy", verdict="live"}', values: 0+10x400}
      - {series: 'raspireader_pad_verdicts_total{instance="healthy", verdict="spoof"}', values: 0+0.2x400}
      - {series: 'raspireader_pad_verdicts_total{instance="failing", verdict="live"}', values: 0+10x400}
      - {series: 'raspireader_pad_verdicts_total{instance="failing", verdict="spoof"}', values: 0+2x400}
      - {series: 'raspireader_pad_image_quality_ratio{instance="healthy", view="ftir", measure="contrast"}', values: 1x400}
      - {series: 'raspireader_pad_image_quality_ratio{instance="failing", view="ftir", measure="contrast"}', values: 0.5x400}
    alert_rule_test:
      - {eval_time: 4m, alertname: ReaderDown, exp_alerts: []}
      - eval_time: 6m
        alertname: ReaderDown
        exp_alerts:
          - {exp_labels: {instance: failing}, exp_annotations: {summary: failing gives no verdicts}}
      - eval_time: 6h
        alertname: ManyRejected
        exp_alerts:
          - {exp_labels: {instance: failing}, exp_annotations: {summary: failing may be locking people out}}
      - eval_time: 2h
        alertname: ImagesDrifted
        exp_alerts:
          - exp_labels: {instance: failing, view: ftir, measure: contrast}
            exp_annotations: {summary: The ftir contrast of failing has changed}
