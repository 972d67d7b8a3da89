# Example Prometheus rules for a fleet. The thresholds are starting points, not measured on real readers.
groups:
  - name: raspireader-pad
    rules:
      - alert: ReaderDown
        expr: up{job="raspireader-pad"} == 0 or raspireader_pad_ready == 0
        for: 5m
        annotations: {summary: "{{ $labels.instance }} gives no verdicts"}
      - alert: ReaderSimulated
        expr: raspireader_pad_info{simulated="true"} == 1
        annotations: {summary: "{{ $labels.instance }} gives simulated verdicts"}
      - alert: CameraFaults
        expr: increase(raspireader_pad_camera_faults_total[1h]) > 3
        annotations: {summary: "Check the camera cables and lights of {{ $labels.instance }}"}
      - alert: RepeatedSpoofs
        expr: increase(raspireader_pad_lockouts_total[10m]) > 0
        annotations: {summary: "Someone may be attacking {{ $labels.instance }}"}
      - alert: ManyRejected
        expr: >
          sum by (instance) (increase(raspireader_pad_verdicts_total{verdict="spoof"}[6h])) > 10 +
          0.05 * sum by (instance) (increase(raspireader_pad_verdicts_total{verdict="live"}[6h]))
        annotations: {summary: "{{ $labels.instance }} may be locking people out"}
      - alert: ScoresDrifted
        expr: abs(raspireader_pad_score_drift) > 1
        for: 1h
        annotations: {summary: "Clean {{ $labels.instance }}, and calibrate it if this goes on"}
      - alert: ImagesDrifted
        expr: raspireader_pad_image_quality_ratio < 0.75 or raspireader_pad_image_quality_ratio > 1.33
        for: 1h
        annotations: {summary: "The {{ $labels.view }} {{ $labels.measure }} of {{ $labels.instance }} has changed"}
      - alert: SlowVerdicts
        expr: histogram_quantile(0.95, rate(raspireader_pad_latency_seconds_bucket{stage=~"members|audit"}[1h])) > 0.5
        for: 1h
        annotations: {summary: "The {{ $labels.stage }} stage of {{ $labels.instance }} is slow"}
      - alert: ReaderHot
        expr: raspireader_pad_temperature_celsius > 78
        for: 10m
        annotations: {summary: "{{ $labels.instance }} is about to throttle"}
      - alert: DiskFilling
        expr: raspireader_pad_disk_free_bytes < 150e6 or increase(raspireader_pad_audit_failures_total[10m]) > 0
        annotations: {summary: "A full disk turns the verdicts of {{ $labels.instance }} into faults"}
