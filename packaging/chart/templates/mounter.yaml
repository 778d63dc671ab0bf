apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}-mounter
spec:
  # Its mounts end with it, so an upgrade reaches it only when its node has been drained and its pod deleted.
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels: {app.kubernetes.io/name: feedfs, app.kubernetes.io/component: mounter}
  template:
    metadata:
      labels: {app.kubernetes.io/name: feedfs, app.kubernetes.io/component: mounter}
    spec:
      {{- include "feedfs.pod" . | nindent 6 }}
      # A mount has to see a writer's process to tell a file that is finished from one whose writer was killed.
      hostPID: true
      terminationGracePeriodSeconds: 300
      containers:
        - name: mounter
          {{- include "feedfs.image" . | nindent 10 }}
          args:
            - csi
            - --mounter
            - {{ print "--kubelet-dir=" .Values.kubeletDir | quote }}
            - {{ print "--state-dir=" .Values.stateDir | quote }}
            - {{ print "--cache-size=" .Values.cache.size | quote }}
            {{- range ternary (list "/ram") .Values.cache.disks .Values.cache.inMemory }}
            - {{ print "--cache-disks=" . | quote }}
            {{- end }}
            - --
            {{- range .Values.flags }}
            - {{ quote . }}
            {{- end }}
          env:
            {{- if .Values.sharedCacheSecret }}
            - {name: AWS_SHARED_CREDENTIALS_FILE, value: /shared-cache/credentials}
            {{- end }}
            {{- range $name, $value := .Values.env }}
            - {name: {{ quote $name }}, value: {{ quote $value }}}
            {{- end }}
          securityContext:
            privileged: true
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: {{ quote .Values.memory }}}
          volumeMounts:
            - {name: pods, mountPath: "{{ .Values.kubeletDir }}/pods", mountPropagation: Bidirectional}
            - {name: orders, mountPath: "{{ .Values.kubeletDir }}/plugins/csi.feedfs"}
            - {name: state, mountPath: {{ quote .Values.stateDir }}}
            - {name: disks, mountPath: /mnt, mountPropagation: HostToContainer}
            - {name: ram, mountPath: /ram}
            - {name: credentials, mountPath: /tmp}
            {{- if .Values.sharedCacheSecret }}
            - {name: shared-cache, mountPath: /shared-cache}
            {{- end }}
      volumes:
        - name: pods
          hostPath: {path: "{{ .Values.kubeletDir }}/pods", type: Directory}
        - name: orders
          hostPath: {path: "{{ .Values.kubeletDir }}/plugins/csi.feedfs", type: DirectoryOrCreate}
        - name: state
          hostPath: {path: {{ quote .Values.stateDir }}, type: DirectoryOrCreate}
        - name: disks
          hostPath: {path: /mnt, type: DirectoryOrCreate}
        - name: ram
          emptyDir: {medium: Memory}
        - name: credentials
          emptyDir: {medium: Memory}
        {{- with .Values.sharedCacheSecret }}
        - name: shared-cache
          secret: {secretName: {{ quote . }}}
        {{- end }}
