apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "winnow.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ .Values.maxUnavailable }}
  selector:
    matchLabels:
      {{- include "winnow.selector" . | nindent 6 }}
