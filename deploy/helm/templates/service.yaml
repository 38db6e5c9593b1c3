apiVersion: v1
kind: Service
metadata:
  {{- include "winnow.metadata" . | nindent 2 }}
spec:
  # Clients choose their pods, and must go on reaching one that drains.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "winnow.selector" . | nindent 4 }}
  ports:
    - { name: grpc, port: 50051, targetPort: grpc }
    - { name: metrics, port: 9464, targetPort: metrics }
