apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: csi.feedfs
spec:
  attachRequired: false
  podInfoOnMount: true
  # Otherwise kubelet would walk the whole bucket to change its files' group.
  fsGroupPolicy: None
  volumeLifecycleModes: [Persistent, Ephemeral]
  # This is how fresh tokens arrive.
  requiresRepublish: true
  tokenRequests:
    - audience: sts.amazonaws.com
    - audience: api://AzureADTokenExchange
    {{- with .Values.google.pool }}
    - audience: {{ quote . }}
    {{- end }}
