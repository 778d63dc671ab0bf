apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}-plugin
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: feedfs, app.kubernetes.io/component: plugin}
  template:
    metadata:
      labels: {app.kubernetes.io/name: feedfs, app.kubernetes.io/component: plugin}
    spec:
      {{- include "feedfs.pod" . | nindent 6 }}
      containers:
        - name: plugin
          {{- include "feedfs.image" . | nindent 10 }}
          args:
            - csi
            - {{ print "--kubelet-dir=" .Values.kubeletDir | quote }}
            - {{ print "--default-scheme=" .Values.defaultScheme | quote }}
            {{- range .Values.allowedEndpoints }}
            - {{ print "--allow-endpoint=" . | quote }}
            {{- end }}
            {{- if .Values.allowNodeIdentity }}
            - --allow-node-identity
            {{- end }}
            {{- if .Values.google.pool }}
            - {{ print "--google-pool=" .Values.google.pool | quote }}
            - {{ print "--google-provider=" (required "google.pool needs google.provider" .Values.google.provider) | quote }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: 10m, memory: 32Mi}
            limits: {memory: 256Mi}
          volumeMounts:
            - {name: registry, mountPath: "{{ .Values.kubeletDir }}/plugins_registry"}
            - {name: orders, mountPath: "{{ .Values.kubeletDir }}/plugins/csi.feedfs"}
      volumes:
        - name: registry
          hostPath: {path: "{{ .Values.kubeletDir }}/plugins_registry", type: Directory}
        - name: orders
          hostPath: {path: "{{ .Values.kubeletDir }}/plugins/csi.feedfs", type: DirectoryOrCreate}
